"""Persists the job checkpoint and the tank level from a background thread, so that spraying never blocks on disk."""

import hashlib
import math
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Anchor, Event, Inputs, JobResumed, OperatorCommand, RunEnded
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import JOB_SETTING_NAMES, Sensitivity
from sprayerd.daemon import tank_store
from sprayerd.files import get_state_directory, write_atomically
from sprayerd.jobs.documents import JobProgress
from sprayerd.pipeline.observer import Observer

VERSION = 1
MAX_INTERRUPTION_S = 15 * 60


class JobCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    job_id: str
    job_name: str
    run_index: int
    boot_id: str
    monotonic_s: float  # when the boom crossed the last ground in `totals`
    unix_s: float  # the same instant on the wall clock, which may have no RTC battery
    mode: Mode
    sensitivity: Sensitivity
    min_weed_mm: float | None = None
    rate_l_ha: float | None = None  # these two are None unless the operator has changed them
    overlap_shutoff: bool | None = None
    blanket_l_ha: float | None = None
    nozzles_off: frozenset[int] = frozenset()
    was_armed: bool
    was_moving: bool
    has_stopped_in_order: bool = False
    totals: dict[str, float]
    anchor: Anchor | None

    def get_age_s(self) -> float:
        """After a reboot this is a lower bound, as the wall clock may not have advanced while powered off."""
        if self.boot_id == read_boot_id():
            return max(0.0, time.monotonic() - self.monotonic_s)
        return max(time.monotonic(), time.time() - self.unix_s)

    def can_continue(self, job_name: str) -> bool:
        """A power loss while stationary is treated as the end of the job, as its duration is unknown."""
        is_interrupted = self.was_armed or not self.has_stopped_in_order
        is_recent = self.get_age_s() <= MAX_INTERRUPTION_S and (self.was_moving or self.boot_id == read_boot_id())
        return is_interrupted and is_recent and job_name == self.job_name


def read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def load_checkpoint(path: Path) -> JobCheckpoint | None:
    try:
        checkpoint = msgspec.json.decode(path.read_bytes(), type=JobCheckpoint)
    except OSError, msgspec.DecodeError:
        return None
    return checkpoint if checkpoint.version == VERSION else None


POLL_INTERVAL_S = 0.02
SYNC_INTERVAL_S = 0.5
TANK_SYNC_INTERVAL_S = 2.0  # the checkpoint corrects the level for the litres sprayed since
UNSYNCED_FILE_BYTES = 4096


class _PersistedState(NamedTuple):
    checkpoint: JobCheckpoint
    tank_remaining_l: float | None
    refill_count: int

    @property
    def settings(self) -> tuple[object, ...]:
        """A change in these is synced immediately."""
        checkpoint = self.checkpoint
        spray_settings = (getattr(checkpoint, name) for name in (*JOB_SETTING_NAMES, "nozzles_off"))
        return *spray_settings, checkpoint.was_armed, checkpoint.was_moving, self.refill_count


class StateStore(Observer):
    """Each checkpoint goes to the page cache, which persists after SIGKILL. One per SYNC_INTERVAL_S is also synced."""

    def __init__(self, config: Config, *, starts_armed: bool, progress: JobProgress | None = None) -> None:
        """`progress` is that of a cab job, which continues however long ago it stopped."""
        self.error_message = ""
        self.stop_event = threading.Event()
        key = hashlib.sha256(bytes(config.path.resolve())).hexdigest()[:12]
        self._tank_path, self._synced_path, self._unsynced_path = (
            get_state_directory() / name for name in (f"tank-{key}.json", f"job-{key}.json", f"job-{key}.live.json")
        )
        self._job_name, self._boot_id = config.job.name if config.job else "", read_boot_id()
        if progress:
            section_number = config.boom.sections.index(config.boom.section) + 1 if config.boom else 1
            self._synced_path = get_state_directory() / "checkpoints" / f"{progress.id}-{section_number}.json"
            self._unsynced_path, self._job_name = self._synced_path.with_suffix(".live.json"), progress.id
        self._progress = progress
        self._capacity_l = config.job.tank_l if config.job else None
        self._lock_names = tuple(config.get_lock_names())
        previous = load_checkpoint(self._unsynced_path)
        if previous is None or previous.boot_id != self._boot_id:
            previous = load_checkpoint(self._synced_path)
        # `run --arm` after a clean shutdown starts a new job.
        is_new_job = previous and previous.has_stopped_in_order and starts_armed and not progress
        self._previous_checkpoint = None if is_new_job else previous
        self._resumed_checkpoint = (
            self._previous_checkpoint
            if self._previous_checkpoint and (progress or self._previous_checkpoint.can_continue(self._job_name))
            else None
        )
        self.job_id = self._resumed_checkpoint.job_id if self._resumed_checkpoint else secrets.token_hex(4)
        self.run_index = self._resumed_checkpoint.run_index + 1 if self._resumed_checkpoint else 0
        if progress:
            self.job_id, self.run_index = progress.id, max(self.run_index, progress.run_count)
        self._state: _PersistedState | None = None
        self._synced_state: _PersistedState | None = None
        self._synced_s = self._tank_synced_s = -math.inf
        self.refill_count = 0
        self._coverage_end: tuple[float, Anchor | None] = time.monotonic(), None
        self._is_restoring = True
        self._was_armed_at_stop: bool | None = None

    def restore_events(self) -> list[Event]:
        """Return the events that put a new core in the previous run's state. Call it while holding the device locks."""
        now_s, events, previous = time.monotonic(), self._restore_job(), self._previous_checkpoint
        if self._resumed_checkpoint and (nozzles_off := self._resumed_checkpoint.nozzles_off):
            events.append(OperatorCommand(now_s, "switch_off", nozzles=tuple(nozzles_off)))
        tank_store.delete_stale_levels(self._tank_path, self._lock_names)
        if self._capacity_l and (tank_level := tank_store.load_tank_level(self._tank_path)):
            remaining_l = tank_level.left_l or 0.0
            if previous and previous.job_id == tank_level.job_id:
                remaining_l -= max(0.0, previous.totals.get("litres", 0.0) - tank_level.job_litres)
            litres = min(max(0.0, remaining_l), self._capacity_l)
            events.append(OperatorCommand(now_s, "refill", litres=litres, is_restored=True))
        return events

    def continue_from(self, previous: StateStore) -> list[Event]:
        """Return the events that restore the job when its run follows that of `previous`, in the same daemon."""
        assert previous._state
        checkpoint, tank_remaining_l, _ = previous._state
        if previous.job_id == self.job_id:  # newer than the file
            self._resumed_checkpoint = checkpoint
        events, now_s = self._restore_job(), time.monotonic()
        if checkpoint.nozzles_off:
            events.append(OperatorCommand(now_s, "switch_off", nozzles=tuple(checkpoint.nozzles_off)))
        if tank_remaining_l is not None:
            events.append(OperatorCommand(now_s, "refill", litres=tank_remaining_l, is_restored=True))
        return events

    def _restore_job(self) -> list[Event]:
        now_s = time.monotonic()
        if not (job := self._resumed_checkpoint):
            was_armed = bool(self._previous_checkpoint and self._previous_checkpoint.was_armed)
            totals = self._progress.section_totals if self._progress else {}
            return [JobResumed(now_s, now_s, totals, was_armed)] if was_armed or totals else []
        # After a pause, the ground between the two runs is not part of the job.
        stopped_s, anchor = (now_s - job.get_age_s(), job.anchor) if job.can_continue(self._job_name) else (now_s, None)
        # Separate commands, since the configuration may no longer allow one of them.
        settings = [{name: value} for name in reversed(JOB_SETTING_NAMES) if (value := getattr(job, name)) is not None]
        settings.sort(key=lambda setting: "rate_l_ha" not in setting)  # it limits the blanket's
        return [
            JobResumed(now_s, stopped_s, job.totals, job.was_armed, anchor),
            *(OperatorCommand(now_s, "set", **setting) for setting in settings),
        ]

    def end_restore(self) -> None:
        """Until this call, a partially restored core must not overwrite the saved state."""
        self._is_restoring = False

    def begin_stop(self, *, was_armed: bool) -> None:
        """Save `was_armed`, as the disarm that follows is internal and is not an operator's acknowledgement."""
        self._was_armed_at_stop = was_armed

    def on_step(self, event: Event, controller: Controller) -> None:
        if update := controller.coverage.update:
            self._coverage_end = max(update.end_s, self._coverage_end[0]), update.anchor
        if self._is_restoring or not (update or isinstance(event, OperatorCommand | Inputs)):
            return
        self.refill_count += isinstance(event, OperatorCommand) and event.action == "refill"
        end_s, anchor = self._coverage_end
        rules, dose, has_shutoff = controller.rig.rules, controller.dose.status, controller.overlap.is_enabled
        checkpoint = JobCheckpoint(
            job_id=self.job_id,
            job_name=self._job_name,
            run_index=self.run_index,
            boot_id=self._boot_id,
            monotonic_s=end_s,
            unix_s=time.time(),
            mode=controller.mode,
            sensitivity=controller.planner.ground_map.sensitivity,
            min_weed_mm=controller.planner.ground_map.min_weed_mm,
            rate_l_ha=None if dose.rate_l_ha == rules.rate_l_ha else dose.rate_l_ha,
            overlap_shutoff=None if has_shutoff == rules.overlap_shutoff else has_shutoff,
            blanket_l_ha=dose.blanket_l_ha,
            nozzles_off=controller.operator_off,
            was_armed=controller.is_expected_to_spray if self._was_armed_at_stop is None else self._was_armed_at_stop,
            was_moving=not controller.is_stationary,
            has_stopped_in_order=isinstance(event, RunEnded) and not event.has_crashed,
            totals=controller.coverage.totals.to_dict(),
            anchor=anchor,
        )
        self._state = _PersistedState(
            checkpoint, controller.tank.get_remaining_l(controller.coverage.totals.litres), self.refill_count
        )

    def is_refill_synced(self, refill_count: int) -> bool:
        """Also true if the write has failed, which `error_message` then reports."""
        return self._synced_state is not None and self._synced_state.refill_count >= refill_count

    def run(self) -> None:
        """Save until `stop_event` is set."""
        saved_state, is_stopping = None, False
        while not is_stopping:
            is_stopping = self.stop_event.wait(POLL_INTERVAL_S)
            if (state := self._state) and (state is not saved_state or is_stopping):
                saved_state = state
                with suppress(OSError):  # the synced file reports the same error
                    self._write_unsynced(state.checkpoint)
                if is_stopping or self._is_sync_due(state):
                    self._sync_state(state, is_last=is_stopping)

    def _write_unsynced(self, checkpoint: JobCheckpoint) -> None:
        """Overwrite in place: a rename would make ext4 flush each checkpoint to the SD card."""
        self._unsynced_path.parent.mkdir(parents=True, exist_ok=True)
        with open(
            self._unsynced_path, "r+b", 0, opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o666)
        ) as file:
            file.write(msgspec.json.encode(checkpoint).ljust(UNSYNCED_FILE_BYTES))

    def _is_sync_due(self, state: _PersistedState) -> bool:
        synced = self._synced_state
        if synced is None or state.settings != synced.settings:
            return True
        progress, synced_progress = (
            (snapshot.checkpoint.totals["driven_m2"], snapshot.tank_remaining_l) for snapshot in (state, synced)
        )
        has_changed = progress != synced_progress or bool(self.error_message)
        return has_changed and time.monotonic() >= self._synced_s + SYNC_INTERVAL_S

    def _sync_state(self, state: _PersistedState, *, is_last: bool) -> None:
        error_message, checkpoint, synced = "", state.checkpoint, self._synced_state
        is_tank_due = is_last or not synced or state.settings != synced.settings or not checkpoint.was_moving
        try:
            if self._capacity_l and (is_tank_due or time.monotonic() >= self._tank_synced_s + TANK_SYNC_INTERVAL_S):
                tank_level = tank_store.TankLevel(
                    tank_store.VERSION,
                    state.tank_remaining_l,
                    self.job_id,
                    checkpoint.totals["litres"],
                    self._lock_names,
                )
                tank_store.save_tank_level(self._tank_path, tank_level)
                self._tank_synced_s = time.monotonic()
            with write_atomically(self._synced_path) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(checkpoint))
        except OSError as error:
            error_message = f"{self._synced_path.parent}: {error.strerror}"
        self._synced_state, self._synced_s, self.error_message = state, time.monotonic(), error_message
