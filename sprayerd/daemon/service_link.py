"""Supervises the service process and sends it events and frames, without blocking the main process."""

import math
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from urllib.parse import urlsplit

import structlog

from sprayerd.cameras.source import Image
from sprayerd.config.cab import CabConfig
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.coverage.strips import BoomStrips
from sprayerd.core.events import Event, FaultChange, GroundCovered, Inputs, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.rig import Rig
from sprayerd.core.status import DaemonStatus
from sprayerd.daemon.cluster_lease_guard import NO_LEASE, ClusterLeaseGuard
from sprayerd.daemon.service_process import Outbox, ServiceProcess, Wakeup
from sprayerd.errors import SprayerError
from sprayerd.files import get_state_directory
from sprayerd.ipc.bounded_queue import BoundedQueue
from sprayerd.ipc.service_messages import (
    CabMachineInfo,
    CommandRequest,
    CommandResponse,
    EventGap,
    Frame,
    Heartbeat,
    JobContext,
    JobRequest,
    Lease,
    Notices,
    RecorderFactory,
    RelayedCommand,
    RunInfo,
    ServiceInit,
    ServiceMessage,
    SyncMarker,
)
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.step_encoder import StepEncoder

SEND_INTERVAL_S = 0.05
MAX_QUEUED_FRAME_COUNT = 2
STOP_TIMEOUT_S = 5.0
RETRY_INTERVAL_S = 0.5
MIN_RUN_DURATION_S = 3.0  # a process that ran for longer is restarted without a delay
RELAYED_ACTIONS = ("arm", "disarm", "set", "refill")
log = structlog.get_logger()


def _build_machine_info(config: Config, rig: Rig) -> CabMachineInfo:
    strips = BoomStrips(rig.nozzles)
    return CabMachineInfo(
        job=config.job.name if config.job else "",
        right_m=tuple(config.nozzles.right_m),
        left_edge_m=float(strips.edges_m[0]),
        right_edge_m=float(strips.edges_m[-1]),
        width_m=float(strips.widths_m.sum()),
        camera_count=len(rig.cameras),
        tank_l=rig.tank_l,
        has_flow_rate=bool(config.nozzles.flow_lpm),
        may_broadcast=rig.rules.may_broadcast,
        frame_widths_m=tuple(camera.m_per_px * camera.size_px[0] for camera in rig.cameras),
    )


def _build_run_info(start_s: float) -> RunInfo:
    return RunInfo(start_s, time.time() + start_s - time.monotonic())


class ServiceLink(Observer):
    def __init__(
        self,
        config: Config,
        rig: Rig,
        open_recorder: RecorderFactory | None,
        build_status: Callable[[], DaemonStatus],
        execute_command: Callable[[OperatorCommand], None],
        submit_operation: Callable[[Callable[[], object]], Future[DaemonStatus]],
    ) -> None:
        """`build_status` and `execute_command` run on the core's thread; `submit_operation` queues work for it."""
        self.job_requests: SimpleQueue[tuple[JobRequest, int | None] | None] = SimpleQueue()  # with the process's ID
        self._received_events: deque[GroundCovered] = deque()
        self._build_status = build_status
        cab = config.cab
        if cab.needs_token and not cab.token_file:
            cab = replace(cab, token_file=get_state_directory().absolute() / "cab-token")
        self._init = ServiceInit(RunInfo(0, 0), open_recorder, _build_machine_info(config, rig), cab, config.boom)
        self._is_enabled = bool(open_recorder or cab.enabled or config.boom)
        self._lease_guard = ClusterLeaseGuard(rig.has_master_switch) if config.boom else None
        self._execute_command, self._submit_operation = execute_command, submit_operation
        self._encoder = StepEncoder(lambda _: build_status())
        self._item_queue = BoundedQueue[ServiceInit]()
        # One queue, so that the service process sees these in the order of execution.
        self._control_messages: deque[CommandResponse | RelayedCommand | SyncMarker] = deque()
        self._has_pending_arm = False
        self._relayed_disarm_s = self._delivered_disarm_s = -math.inf
        self.drained_s = math.inf  # requests received before this time are submitted; infinite with no process
        self._supervisor_error: Exception | None = None
        self._frames: deque[Frame] = deque(maxlen=MAX_QUEUED_FRAME_COUNT)
        self._item_outbox = Outbox(self._drain_items, SEND_INTERVAL_S, Wakeup())
        self._frame_outbox = Outbox(self._drain_frames, RETRY_INTERVAL_S, Wakeup())
        self._closing = threading.Event()
        self._supervisor = threading.Thread(target=self._run_supervisor, name="service", daemon=True)
        self._heartbeat = Heartbeat({}, 0.0 if open_recorder else math.inf)
        self._active_notices: Notices = {}
        self._sent_s = -math.inf
        self._last_frame_s: dict[int, float] = {}
        self.pid: int | None = None

    @property
    def cab_url(self) -> str | None:
        return self._heartbeat.cab_url

    @property
    def bound_cab_config(self) -> CabConfig:
        """With the port that is in use, and the default token file."""
        return replace(self._init.cab, port=urlsplit(self.cab_url or "").port or self._init.cab.port)

    def get_cab_link(self) -> dict[str, str | None]:
        heartbeat, cab = self._heartbeat, self._init.cab
        if not heartbeat.cab_url:
            reason = heartbeat.notices.get(
                Fault.CAB_UNAVAILABLE, "it is starting" if cab.enabled else "cab.enabled is false"
            )
            raise SprayerError(f"the cab page is not being served: {reason}")
        return {"url": heartbeat.cab_url, "listen": cab.listen, "token": heartbeat.cab_token}

    def execute_operator_command(self, command: OperatorCommand, *, from_boom: bool = False) -> None:
        """Execute an operator's command, and relay it to the rest of the boom. Call on the core's thread."""
        if self._lease_guard and command.action in ("arm", "start") and not from_boom:
            self._lease_guard.check_arming()
        self._execute_command(command)
        if self._lease_guard and command.action == "disarm":
            self._lease_guard.acknowledge_lapse()
        if self._lease_guard and command.action in RELAYED_ACTIONS and not from_boom:
            self._relay_command(command)

    def request_sync(self, at_s: float) -> None:
        """Make `drained_s` advance to `at_s`, once the requests received before then are submitted."""
        if self._is_enabled:
            self._send_control_message(SyncMarker(at_s))

    def relay_pending_arm(self) -> None:
        """Call when no queued Disarm can cancel the last Arm: until then it must not reach other sections."""
        if self._has_pending_arm:
            self._has_pending_arm, self._relayed_disarm_s = False, -math.inf
            self._send_control_message(RelayedCommand(OperatorCommand(time.monotonic(), "arm")))

    def _relay_command(self, command: OperatorCommand) -> None:
        if command.action == "arm":
            self._has_pending_arm = True
            return
        command = replace(command, at_s=time.monotonic())
        if command.action == "disarm":
            self._relayed_disarm_s = command.at_s
        self._send_control_message(RelayedCommand(command))

    def _send_control_message(self, message: CommandResponse | RelayedCommand | SyncMarker) -> None:
        self._control_messages.append(message)
        self._item_outbox.wakeup.set()

    def begin_run(self, config: Config, rig: Rig, open_recorder: RecorderFactory | None, job: JobContext) -> None:
        """The steps that follow are of another controller. Call before `on_start`, or on the core's thread."""
        init = self._init._replace(open_recorder=open_recorder, machine=_build_machine_info(config, rig), job=job)
        self._encoder = StepEncoder(lambda _: self._build_status())
        self._received_events.clear()
        if self._supervisor.is_alive():
            self._item_queue.put_marker(init._replace(run=_build_run_info(time.monotonic())))
        else:
            self._init, self._is_enabled = init, self._is_enabled or bool(open_recorder)
            self._heartbeat = Heartbeat({}, 0.0 if open_recorder else math.inf)

    def send_response(self, request_id: int, service_pid: int | None, error_message: str) -> None:
        if service_pid == self.pid:  # a restarted service process reuses request IDs
            self._send_control_message(CommandResponse(request_id, error_message))

    def on_start(self, start_s: float) -> None:
        self._init = self._init._replace(run=_build_run_info(start_s))
        if self._is_enabled:
            self._supervisor.start()

    def on_step(self, event: Event, controller: Controller) -> None:
        if not self._is_enabled:
            return
        for item in self._encoder.encode_step(event, controller):
            self._item_queue.put(item)
        self._has_pending_arm &= controller.arming.armed
        # A switch that is already on at startup does not arm.
        if self._lease_guard and isinstance(event, Inputs) and event.master_switch == controller.arming.armed:
            self._relay_command(OperatorCommand(event.at_s, "arm" if event.master_switch else "disarm"))

    def on_frame_processed(self, camera_index: int, exposure_s: float, image: Image) -> None:
        interval_s = self._heartbeat.frame_interval_s
        if (
            exposure_s - self._last_frame_s.get(camera_index, -sys.float_info.max) >= interval_s
            and not self._item_queue.is_congested
        ):
            self._last_frame_s[camera_index] = exposure_s
            self._frames.append(Frame(camera_index, exposure_s, image))
            self._frame_outbox.wakeup.set()

    def poll(self, now_s: float, controller: Controller) -> list[Event]:
        """Call once a tick. Re-raise the exception of a failed supervisor thread."""
        if self._supervisor_error:
            raise self._supervisor_error
        events = self._lease_guard.poll(now_s, controller) if self._lease_guard else []
        events += [replace(self._received_events.popleft(), at_s=now_s) for _ in range(len(self._received_events))]
        previous_notices, self._active_notices = self._active_notices.items(), self._heartbeat.notices
        events += [FaultChange(now_s, fault, False) for fault, _ in previous_notices - self._active_notices.items()]
        return events + [
            FaultChange(now_s, fault, True, None, reason)
            for fault, reason in self._active_notices.items() - previous_notices
        ]

    def close(self) -> None:
        """Call after the last event. A recorder that is still writing after the timeout is not killed."""
        self._item_queue.flush_gap()
        for event in (self._closing, self._item_outbox.wakeup, self._frame_outbox.wakeup):
            event.set()
        if self._supervisor.is_alive():
            self._supervisor.join(STOP_TIMEOUT_S)
        if self._supervisor.is_alive() and self._init.open_recorder:
            log.warning("the recording is still being written")

    def _run_supervisor(self) -> None:
        try:
            self._supervise_process()
        except Exception as error:  # with no supervisor, the page's Disarm would never be read
            self._supervisor_error = error

    def _supervise_process(self) -> None:
        while True:
            is_last_attempt, reason = self._closing.is_set(), "it exited or timed out"
            earliest_restart_s = time.monotonic() + MIN_RUN_DURATION_S
            try:
                if self._run_process(self._init):
                    return
            except OSError as error:
                reason = str(error)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                log.error("service link failed", traceback=traceback.format_exc())
            self.drained_s, init = math.inf, self._init
            if is_last_attempt or (self._closing.is_set() and not init.open_recorder):
                return
            if self._lease_guard:
                self._lease_guard.renew_lease(NO_LEASE)
            self._heartbeat = self._heartbeat._replace(notices={Fault.SERVICE_LOST: reason}, cab_url=None)
            self._init = init._replace(run=init.run._replace(restart_count=init.run.restart_count + 1))
            if time.monotonic() < earliest_restart_s:
                self._closing.wait(RETRY_INTERVAL_S)

    def _run_process(self, init: ServiceInit) -> bool:
        """Run one service process until it exits. Return True if the exit was requested."""
        initial_messages: list[object] = [init]
        if self._sent_s > self._heartbeat.recorded_s:
            initial_messages.append(EventGap(max(init.run.start_s, self._heartbeat.recorded_s), self._sent_s))
        self._control_messages.clear()
        if (disarm_s := self._relayed_disarm_s) > self._delivered_disarm_s:
            initial_messages.append(RelayedCommand(OperatorCommand(disarm_s, "disarm")))
        with closing(ServiceProcess(initial_messages, self._item_outbox, self._frame_outbox, self._closing)) as process:
            self.pid = process.pid
            for message in process.receive_messages():
                if message is None:
                    return True
                self.drained_s = -math.inf if self.drained_s == math.inf else self.drained_s
                self._handle_message(message)
        return False

    def _handle_message(self, message: Heartbeat | ServiceMessage) -> None:
        if isinstance(message, Heartbeat):
            if message.cab_url and message.cab_url != self._heartbeat.cab_url:
                hint = {"token": "run `sprayerd cab` to see it"} if message.cab_token else {}
                log.info("cab page", at=message.cab_url, **hint)
            self._heartbeat = message._replace(recorded_s=max(message.recorded_s, self._heartbeat.recorded_s))
            self._delivered_disarm_s = max(self._delivered_disarm_s, message.delivered_disarm_s)
        elif isinstance(message, Lease):
            if self._lease_guard:
                self._lease_guard.renew_lease(message)
        elif isinstance(message, SyncMarker):
            self.drained_s = message.at_s
        elif isinstance(message, GroundCovered):
            self._received_events.append(message)
        elif isinstance(message, JobRequest):
            self.job_requests.put((message, self.pid))
        else:
            self._submit_operation(partial(self._execute_request, message, self.pid))

    def _execute_request(self, request: CommandRequest, service_pid: int | None) -> None:
        error_message = ""
        try:
            received_disarm_s = max(request.received_disarm_s, self._delivered_disarm_s)
            if request.from_boom and request.command.action == "arm" and received_disarm_s < self._relayed_disarm_s:
                raise SprayerError("arm was cancelled by a Disarm that the other sections have not received yet")
            self.execute_operator_command(request.command, from_boom=request.from_boom)
        except SprayerError as error:
            error_message = str(error)
        self.send_response(request.request_id, service_pid, error_message)

    def _drain_items(self) -> Iterator[object]:
        # Count control messages first and send them last, so that each follows the snapshot that shows its effect.
        message_count = len(self._control_messages)
        for item in self._item_queue.drain():
            self._sent_s = item.at_s
            if isinstance(item, ServiceInit):
                self._init = item
            yield item
        yield from (self._control_messages.popleft() for _ in range(message_count))

    def _drain_frames(self) -> Iterator[object]:
        while self._frames:
            yield self._frames.popleft()
