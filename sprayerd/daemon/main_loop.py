"""The daemon: its threads post to one event queue, and one loop steps the controller and renews the lease."""

import gc
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

import cv2
import structlog

from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DEFAULT_FPS, CameraSource
from sprayerd.config.cab import CabConfig
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, FaultChange, GroundCovered, OperatorCommand, RunEnded, Tick
from sprayerd.core.faults import Fault
from sprayerd.core.scheduling.plan import TICK_S
from sprayerd.core.status import DaemonStatus
from sprayerd.daemon.camera_thread import CameraReader
from sprayerd.daemon.detector_thread import DetectorWorker
from sprayerd.daemon.job_loader import ExternalState, JobLoader, PreparedRun
from sprayerd.daemon.service_link import ServiceLink
from sprayerd.daemon.speed_thread import run_speed_reader
from sprayerd.daemon.state_store import StateStore
from sprayerd.daemon.systemd_notify import SystemdNotifier
from sprayerd.daemon.valve_link import ValveLink
from sprayerd.daemon.valve_process.priority import CORE_PRIORITY, disable_realtime, enable_realtime
from sprayerd.errors import SprayerError
from sprayerd.ipc import control_server, device_locks
from sprayerd.ipc.command_policy import CommandPolicy, StallBarrier
from sprayerd.ipc.service_messages import RecorderFactory
from sprayerd.ipc.valve_messages import ValveProcessInit
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.speed_limits import compute_max_speeds_mps
from sprayerd.speed.factory import open_speed_source
from sprayerd.speed.source import SpeedSource
from sprayerd.speed.vision import get_vision_sources
from sprayerd.speed.wheel import BoardWheel

START_DELAY_S = 0.03  # lets every thread start before a recording's first frame
VALVE_STATUS_TIMEOUT_S = 1.0  # max age of the valve process's last status for a watchdog keepalive
THREAD_JOIN_TIMEOUT_S = 0.5
REFILL_SYNC_TIMEOUT_S = 0.8
WARM_UP_TIMEOUT_S = 1800  # TensorRT takes minutes to build the engine for each input shape
GIL_SWITCH_INTERVAL_S = 0.001
log = structlog.get_logger()


class _Request(NamedTuple):
    operation: Callable[[], object]  # runs on the core's thread
    response: Future[DaemonStatus]


class Daemon:
    """`camera_factories` and `speed_sources` override the configured ones. A `job_loader` replaces `open_recorder`."""

    def __init__(
        self,
        config: Config,
        log_writer: LogWriter,
        observers: Sequence[Observer] = (),
        camera_factories: Sequence[Callable[[], CameraSource]] | None = None,
        speed_sources: Sequence[SpeedSource] | None = None,
        open_recorder: RecorderFactory | None = None,
        job_loader: JobLoader | None = None,
    ) -> None:
        if not config.valves:
            raise SprayerError(f'{config.path} has no [valves] table; driver = "virtual" runs without hardware')
        self.config, self.controller = config, Controller(build_rig(config))
        self.is_stopping = False  # set it to end the run; safe in a signal handler
        self.ends_job = False  # set it before `is_stopping` if the operator does not expect spraying to continue
        self.allows_setup = False  # set it if the caller serves the set-up page after the run
        self.setup_cab: CabConfig | None = None  # not None if the run ended for set-up
        self._log_writer, self._observers, self._job_loader = log_writer, observers, job_loader
        self._configured_rig = self.controller.rig
        self._state_store: StateStore | None = None
        self._first_run: PreparedRun | None = None
        self._job_error = ""  # why the selected job is not loaded
        self._external_state = ExternalState()
        # A refill is confirmed once it is synced to disk. Entries are (refill count, deadline, response).
        self._unconfirmed_refills: deque[tuple[int, float, Future[DaemonStatus]]] = deque()
        self._camera_factories = camera_factories or [partial(open_camera, camera) for camera in config.camera]
        self._speed_sources = speed_sources
        self._queue: SimpleQueue[Event | None] = SimpleQueue()  # None only wakes the loop
        self._requests: deque[_Request] = deque()  # separate, so that no command waits behind events
        self._policy, self._barrier = CommandPolicy(), StallBarrier()
        self._stop_event = threading.Event()
        self._threads: list[threading.Thread] = []
        self._fatal_error: Exception | None = None
        self._notifier = SystemdNotifier()
        self._service = ServiceLink(
            config,
            self.controller.rig,
            open_recorder,
            self._build_status,
            self._execute_command,
            self._submit_operation,
        )

    def run(self, *, arm: bool = False) -> DaemonStatus:
        """Run until `is_stopping` is set or every recording ends. The valves are closed on every exit path."""
        if arm and self.config.boom and not self.controller.rig.has_master_switch:
            raise SprayerError("a section of a wide boom cannot start armed; use the cab page or `sprayerd arm`")
        with ExitStack() as stack:
            self._open_resources(stack)
            self._start_threads(stack)
            if arm:
                self._dispatch_event(OperatorCommand(time.monotonic(), "start"))
            self._run_loop()
            self.ends_job |= not self.is_stopping  # the recordings have ended
        return self._build_status()

    def post_event(self, event: Event) -> None:
        """Thread-safe. The event is timestamped when it is dequeued."""
        self._queue.put(event)

    def _submit_operation(self, operation: Callable[[], object]) -> Future[DaemonStatus]:
        """Queue `operation` for the core's thread. The future resolves to the status after it."""
        request = _Request(operation, Future())
        self._requests.append(request)
        self._queue.put(None)
        return request.response

    def _submit_command(self, command: OperatorCommand | None) -> Future[DaemonStatus]:
        return self._submit_operation(
            partial(self._service.execute_operator_command, command) if command else lambda: None
        )

    def _open_resources(self, stack: ExitStack) -> None:
        config, rig = self.config, self.controller.rig
        lock_names = [
            *config.get_lock_names(),
            *(device_locks.DISARM_SOCKET_PREFIX + name for name in config.get_lock_names()),
        ]
        self._listeners = [stack.enter_context(lock) for lock in device_locks.acquire_device_locks(lock_names)]
        self._observers = [*self._observers, self._service, self._external_state]
        stack.callback(self._service.close)
        stack.callback(self._stop_threads)
        self._valve_link = ValveLink(ValveProcessInit(rig.nozzles, config.drivers, config.get_lock_names()))
        stack.push(lambda error_type, *_: self._close_valves(has_crashed=error_type is not None))
        cv2.setNumThreads(1)  # the core's loop must never wait for a pool of normal-priority threads
        speed_sources = self._speed_sources or [
            open_speed_source(speed, priority) for priority, speed in enumerate(config.speed)
        ]
        self._speed_sources = speed_sources
        self._valve_link.wheel_listeners += [
            speed.receive_count for speed in speed_sources if isinstance(speed, BoardWheel)
        ]
        self._processor = FrameProcessor.open(config, rig)
        self._camera_readers = [CameraReader(i, config, factory) for i, factory in enumerate(self._camera_factories)]
        for reader in self._camera_readers:
            reader.attach_consumers(get_vision_sources(speed_sources, reader.index), self.post_event)
        self._notifier.send(f"EXTEND_TIMEOUT_USEC={WARM_UP_TIMEOUT_S * 10**6}")
        self._processor.warm_up(
            [(reader.source or rig.cameras[reader.index]).size_px for reader in self._camera_readers]
        )
        if self._job_loader:
            self._first_run = self._prepare_first_run(self._job_loader)
            self._adopt_run(self._first_run)
        self._valve_link.wait_until_ready()

    def _prepare_first_run(self, loader: JobLoader) -> PreparedRun:
        try:
            return loader.prepare_run(loader.read_selected_job_id(), self._configured_rig, self._processor.check_job)
        except SprayerError as error:  # the page must be served, so that the operator can correct it
            self._job_error = str(error)
            return loader.prepare_run(None, self._configured_rig, self._processor.check_job)

    def _adopt_run(self, run: PreparedRun) -> None:
        self.controller, self._state_store = run.controller, run.state_store
        self._valve_link.begin_run(run.controller.rig.nozzles)
        self._service.begin_run(run.config, run.controller.rig, run.open_recorder, run.context)

    def _restore_run(self, run: PreparedRun, events: list[Event]) -> None:
        for event in [*events, *([GroundCovered(0.0, tiles=run.dosed_tiles)] if run.dosed_tiles else [])]:
            with suppress(SprayerError):  # the configuration may no longer allow a setting
                self._dispatch_event(replace(event, at_s=time.monotonic()))
        run.state_store.end_restore()

    def _serve_job_requests(self, loader: JobLoader, state_thread: threading.Thread) -> None:
        """Prepare each requested job here, since that blocks, and switch to it on the core's thread."""
        for request, service_pid in iter(self._service.job_requests.get, None):
            try:
                self._check_disarmed()
                run = loader.prepare_run(request.job_id, self._configured_rig, self._processor.check_job)
                self._submit_operation(partial(self._switch_run, run)).result()
                state_thread.join()  # the two runs share the tank's file
                state_thread = self._start_thread("state", run.state_store.run)
                error_message = ""
            except SprayerError as error:
                error_message = str(error)
                self._job_error = error_message if request.is_selected else self._job_error
            self._service.send_response(request.request_id, service_pid, error_message)

    def _check_disarmed(self) -> None:
        if self.controller.arming.armed:
            raise SprayerError("disarm the sprayer before changing the job")

    def _switch_run(self, run: PreparedRun) -> None:
        """Each run has its own controller and recording, so that it can be replayed alone."""
        self._check_disarmed()
        previous_store, now_s = self._state_store, time.monotonic()
        assert previous_store
        self._dispatch_event(OperatorCommand(now_s, "disarm"))  # acknowledges an unintended disarm
        self._dispatch_event(RunEnded(now_s))
        previous_store.stop_event.set()
        while self._unconfirmed_refills:
            self._unconfirmed_refills.popleft()[2].set_result(self._build_status())
        self._job_error = ""
        self._adopt_run(run)
        self._restore_run(run, [*run.state_store.continue_from(previous_store), *self._external_state.list_events()])
        self._dispatch_event(OperatorCommand(time.monotonic(), "disarm"))  # a master switch may be on
        self._renew_lease(time.monotonic())

    def _start_threads(self, stack: ExitStack) -> None:
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
        gc.freeze()  # a full collection of the libraries' objects would exceed LEASE_S
        self._start_s = time.monotonic() + START_DELAY_S
        for observer in self._observers:
            observer.on_start(self._start_s)
        self._worker = DetectorWorker(self._processor, self.post_event, self._observers)
        stack.callback(self._worker.stop)
        self._start_thread("detector", self._worker.run)
        for priority, source in enumerate(self._speed_sources or ()):
            self._start_thread(
                "speed", partial(run_speed_reader, priority, source, self._start_s, self.post_event, self._stop_event)
            )
        for reader in self._camera_readers:
            self._start_thread(
                "camera", partial(reader.run, self._start_s, lambda: self.controller, self._worker, self._stop_event)
            )
        self._control = control_server.ControlServer(
            self._listeners, self._submit_command, self._service.get_cab_link, self._stop_event
        )
        self._start_thread("control", self._control.read_requests)
        self._start_thread("control", self._control.write_responses)
        if (run := self._first_run) and self._job_loader:
            self._first_run = None
            self._restore_run(run, run.state_store.restore_events())
            self._update_fault(Fault.JOB_NOT_LOADED, bool(self._job_error), detail=self._job_error)
            state_thread = self._start_thread("state", run.state_store.run)
            self._start_thread("jobs", partial(self._serve_job_requests, self._job_loader, state_thread))
        detector = self._processor.detector
        self._update_fault(Fault.GPU_FELL_BACK, detector.fell_back)
        log.info(
            "ready",
            provider=detector.provider,
            nozzles=len(self.controller.rig.nozzles),
            cameras=len(self._camera_readers),
        )
        self._notifier.send_ready()
        stack.callback(lambda: self._notifier.send_stopping(will_restart=self.setup_cab is not None))
        if enable_realtime(CORE_PRIORITY, inherited=False):
            stack.callback(disable_realtime)

    def _run_loop(self) -> None:
        next_tick_s = 0.0
        while not (self.is_stopping or all(reader.has_ended for reader in self._camera_readers)):
            if (now_s := time.monotonic()) >= next_tick_s:
                next_tick_s = now_s + TICK_S
                self._handle_tick(now_s)
                self._renew_lease(now_s)
            plan = self.controller.plan
            try:
                event = self._queue.get(timeout=max(0.0, next_tick_s - time.monotonic()))
            except Empty:
                continue
            if event:
                self._dispatch_event(replace(event, at_s=time.monotonic()))
            if self._requests or self.controller.plan is not plan:
                self._renew_lease(self.controller.now_s)

    def _renew_lease(self, lease_start_s: float) -> None:
        """Execute the queued commands, then renew the lease unless a Disarm from a stall may still be unread."""
        barrier, now_s = self._barrier, time.monotonic()
        if barrier.detect_stall(lease_start_s, now_s):
            self._service.request_sync(barrier.settled_s)
        was_blocking = barrier.is_blocking
        if was_blocking:
            # The valve process reports the master switch.
            local_drained_s = min(self._control.drained_s, self._valve_link.last_received_s - TICK_S)
            barrier.release_if_drained(local_drained_s, self._service.drained_s, now_s)
        self._execute_requests()
        if was_blocking and self.controller.arming.armed and self._policy.is_disarmed_since(barrier.stall_start_s):
            # The master switch was turned on during the stall, and was read after the Disarm.
            self._dispatch_event(OperatorCommand(time.monotonic(), "disarm"))
        if not (barrier.is_blocking and self.controller.arming.armed):
            self._valve_link.renew_lease(self.controller.plan, lease_start_s)
            self._service.relay_pending_arm()

    def _handle_tick(self, now_s: float) -> None:
        for event in self._valve_link.poll(now_s) + self._service.poll(now_s, self.controller):
            self._dispatch_event(event)
        self._dispatch_event(Tick(now_s))
        for reader in self._camera_readers:
            self._fatal_error = self._fatal_error or reader.fatal_error
            self._update_fault(
                Fault.CAMERA_LOST, reader.is_lost(now_s, self._start_s), reader.index, reader.error_message
            )
        if self._fatal_error:
            raise self._fatal_error
        is_model_hung = now_s - self._worker.busy_since_s > self.config.detector.timeout_s
        self._update_fault(Fault.MODEL_HUNG, is_model_hung)
        self._update_fault(Fault.LOG_BLOCKED, self._log_writer.is_dropping_lines)
        if store := self._state_store:
            self._update_fault(Fault.STATE_NOT_SAVED, bool(store.error_message), detail=store.error_message)
            self._update_fault(Fault.JOB_NOT_LOADED, bool(self._job_error), detail=self._job_error)
            refills = self._unconfirmed_refills
            while refills and (store.is_refill_synced(refills[0][0]) or now_s > refills[0][1]):
                refills.popleft()[2].set_result(self._build_status())
        if not is_model_hung and now_s - self._valve_link.last_received_s < VALVE_STATUS_TIMEOUT_S:
            self._notifier.send_keepalive(now_s)

    def _update_fault(self, fault: Fault, active: bool, subject: int | None = None, detail: str = "") -> None:
        if active != self.controller.faults.is_active(fault, subject):
            self._dispatch_event(FaultChange(time.monotonic(), fault, active, subject, detail))

    def _dispatch_event(self, event: Event) -> None:
        self.controller.step(event)
        for observer in self._observers:
            observer.on_step(event, self.controller)
        if self._state_store:
            self._state_store.on_step(event, self.controller)

    def _execute_requests(self) -> None:
        for _ in range(len(self._requests)):
            operation, response = self._requests.popleft()
            refill_count = store.refill_count if (store := self._state_store) else 0
            try:
                operation()
            except SprayerError as error:
                response.set_exception(error)
            else:
                if store and store is self._state_store and store.refill_count != refill_count:
                    deadline_s = time.monotonic() + REFILL_SYNC_TIMEOUT_S
                    self._unconfirmed_refills.append((store.refill_count, deadline_s, response))
                else:
                    response.set_result(self._build_status())

    def _execute_command(self, command: OperatorCommand) -> None:
        """`command.at_s` is its issue time."""
        now_s = time.monotonic()
        self._policy.check_command(command, now_s)
        if command.action == "setup":
            self._stop_for_setup()
            return
        self._dispatch_event(replace(command, at_s=now_s))
        self._policy.record_execution(command, now_s)

    def _stop_for_setup(self) -> None:
        if not (self.allows_setup and self.config.cab.enabled):
            raise SprayerError("set-up needs `sprayerd run` with the cab page, and without --record or --pulses")
        if self.controller.arming.armed:
            raise SprayerError("disarm the sprayer to start set-up")
        self.setup_cab, self.is_stopping = self._service.bound_cab_config, True

    def _build_status(self) -> DaemonStatus:
        return DaemonStatus.from_controller(
            self.controller,
            **self._processor.status_fields,
            pid=os.getpid(),
            valve_pid=self._valve_link.pid,
            rig_digest=self.controller.rig.digest,
            job_id=self._state_store.job_id if self._state_store else "",
            top_speed_kmh=self._compute_max_speed_kmh(),
            service_pid=self._service.pid,
            cab_url=self._service.cab_url,
            look_delay_ms=1000 * self._worker.latency_s,
        )

    def _compute_max_speed_kmh(self) -> float | None:
        sources = [reader.source for reader in self._camera_readers]
        fps = [source.fps if source else DEFAULT_FPS for source in sources]
        speeds_mps = compute_max_speeds_mps(
            self.config, self.controller.planner.footprints, fps, self._worker.mean_processing_s * len(fps)
        )
        max_speed_mps = min(*speeds_mps, *(nozzle.underdose_mps for nozzle in self.controller.rig.nozzles))
        return 3.6 * max_speed_mps if max_speed_mps < math.inf else None

    def _start_thread(self, name: str, target: Callable[[], None]) -> threading.Thread:
        def run_guarded() -> None:
            try:
                target()
            except Exception as error:  # the main loop re-raises it: the daemon must not run without this thread
                self._fatal_error = error

        thread = threading.Thread(target=run_guarded, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _close_valves(self, *, has_crashed: bool) -> None:
        events = self._valve_link.close()
        if self._threads:
            if self._state_store:
                self._state_store.begin_stop(was_armed=self.controller.is_expected_to_spray and not self.ends_job)
            now_s = time.monotonic()
            for event in [*events, OperatorCommand(now_s, "disarm"), RunEnded(now_s, has_crashed)]:
                self._dispatch_event(event)

    def _stop_threads(self) -> None:
        self._stop_event.set()
        self._service.job_requests.put(None)
        if self._state_store:
            self._state_store.stop_event.set()
        deadline_s = time.monotonic() + THREAD_JOIN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0.0, deadline_s - time.monotonic()))
