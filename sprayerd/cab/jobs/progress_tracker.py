"""Accumulates each job's diary from the daemon's statuses: totals, times, position and refills."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from sprayerd.cab.view import SectionSlot
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import OperatorCommand, Position
from sprayerd.ipc.service_messages import JobContext
from sprayerd.jobs.catalog import Catalog
from sprayerd.jobs.documents import ConfiguredJob, Job, JobProgress, Refill

BOOM_SETTLING_S = 3.0  # after a start, the other sections' totals are incomplete for this long
MAX_STATUS_INTERVAL_S = 1.0
REFILL_CORRECTION_S = 60.0  # a refill this soon after another replaces it
LEVEL_TOLERANCE_L = 1e-3
MAX_EARLY_REFILL_COUNT = 20
DEFAULT_JOB_NAME = "Configured job"


class ProgressTracker:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._unsaved: dict[str, JobProgress] = {}
        self._unsaved_jobs: dict[str, ConfiguredJob] = {}
        # Refills wait here for a job that is in the diary, as the tank is often filled before the job is started.
        self._refills: deque[Refill] = deque(maxlen=MAX_EARLY_REFILL_COUNT)
        self._gnss_offset_s: float | None = None
        self._section: SectionStatus | None = None
        self._status_s = -math.inf

    def begin_run(self, context: JobContext, job_name: str) -> None:
        self._context, self._job_name, self._run_start_s = context, job_name, time.monotonic()

    def get_progress(self, job_id: str) -> JobProgress:
        return self._unsaved.get(job_id) or self._catalog.get_document(JobProgress, job_id) or JobProgress(id=job_id)

    def record_event(self, event: Position | OperatorCommand) -> None:
        if isinstance(event, Position):
            self._gnss_offset_s = self._gnss_offset_s if event.unix_s is None else event.unix_s - event.measured_s
        elif event.action == "refill" and not event.is_restored and (section := self._section):
            level_l = (section.tank_l or 0.0) if event.litres is None else event.litres
            self._refills.append(Refill(self._to_unix_s(event.at_s), level_l, section.tank_left_l))

    def record_status(
        self, section: SectionStatus, slots: Sequence[SectionSlot], boom_totals: CoverageTotals, at_s: float
    ) -> None:
        previous, interval_s = self._section, min(at_s - self._status_s, MAX_STATUS_INTERVAL_S)
        self._section, self._status_s, context = section, at_s, self._context
        progress = self.get_progress(context.job_id)
        if not self._catalog.is_loaded or not (context.signature or section.armed or progress.run_count):
            return
        if not (context.signature or progress.run_count):
            self._unsaved_jobs[context.job_id] = self._build_configured_job(section)
        peers = [slot.section for slot in slots if slot.section and slot.name != section.name]
        peer_jobs = {(peer.name, peer.job_id) for peer in peers if peer.cab_job_id == section.cab_job_id}
        paths = {*progress.recording_paths, *([str(context.recording_path)] if context.recording_path else [])}
        changes: dict[str, Any] = {
            "run_count": max(progress.run_count, context.run_index + 1),
            "recording_paths": tuple(sorted(paths)),
            "peer_jobs": tuple(sorted({*progress.peer_jobs, *peer_jobs})),
            "refills": self._merge_refills(progress.refills),
        }
        # Compared by area, since the counters of frames advance at a standstill, when nothing need be written.
        if _get_area_and_litres(section.totals) > _get_area_and_litres(progress.section_totals):
            changes["section_totals"] = section.totals
        area_and_litres, stored_area_and_litres = (
            _get_area_and_litres(vars(boom_totals)),
            _get_area_and_litres(progress.totals),
        )
        is_complete = len(peer_jobs) == len(slots) - 1 and time.monotonic() > self._run_start_s + BOOM_SETTLING_S
        if area_and_litres > stored_area_and_litres or (is_complete and area_and_litres != stored_area_and_litres):
            changes["totals"] = boom_totals.to_dict()
        if section.armed:
            unix_s = self._to_unix_s(at_s)
            changes |= {"start_unix_s": progress.start_unix_s or unix_s, "end_unix_s": unix_s}
            changes["spraying_s"] = progress.spraying_s + interval_s * bool(previous and previous.armed)
            if progress.latitude is None and section.position:
                changes |= {"latitude": section.position.latitude, "longitude": section.position.longitude}
        if (updated := replace(progress, **changes)) != progress:
            self._unsaved[context.job_id] = updated

    async def save(self) -> None:
        progresses, jobs = list(self._unsaved.values()), list(self._unsaved_jobs.values())
        if progresses:
            await self._catalog.save(*jobs, *progresses)
        for job in jobs:
            self._unsaved_jobs.pop(job.id, None)
        self._unsaved = {job_id: progress for job_id, progress in self._unsaved.items() if progress not in progresses}

    def _to_unix_s(self, at_s: float) -> float:
        return at_s + (time.time() - time.monotonic() if self._gnss_offset_s is None else self._gnss_offset_s)

    def _build_configured_job(self, section: SectionStatus) -> ConfiguredJob:
        return ConfiguredJob(
            id=self._context.job_id,
            name=" ".join(self._job_name.split()) or DEFAULT_JOB_NAME,
            state="running",
            sequence=get_next_sequence(self._catalog),
            field_name=self._job_name,
            growing=self._context.growing,
            rate_l_ha=section.dose.rate_l_ha,
        )

    def _merge_refills(self, stored: tuple[Refill, ...]) -> tuple[Refill, ...]:
        refills = list(stored)
        while self._refills:
            refill = self._refills.popleft()
            if refills and _is_correction(refill, refills[-1]):
                refill = replace(refill, previous_l=refills.pop().previous_l)
            if refill.previous_l is None or abs(refill.level_l - refill.previous_l) > LEVEL_TOLERANCE_L:
                refills.append(refill)
        return tuple(refills)


def get_next_sequence(catalog: Catalog) -> int:
    jobs = [*catalog.list_documents(Job), *catalog.list_documents(ConfiguredJob)]
    return 1 + max((job.sequence for job in jobs), default=0)


def _is_correction(refill: Refill, earlier: Refill) -> bool:
    """Raising the level again after some was sprayed is another refill."""
    is_top_up = refill.previous_l is not None and refill.previous_l < min(refill.level_l, earlier.level_l) - 1e-6
    return abs(refill.unix_s - earlier.unix_s) < REFILL_CORRECTION_S and not is_top_up


def _get_area_and_litres(totals: dict[str, float]) -> tuple[float, float]:
    return totals.get("driven_m2", 0.0), totals.get("litres", 0.0)
