"""Keeps the main process on the selected job, and starts, pauses and finishes jobs. It runs on the event loop."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from msgspec.structs import replace

from sprayerd.cab.jobs.live_map import LiveMap
from sprayerd.cab.jobs.progress_tracker import ProgressTracker
from sprayerd.cab.view import SectionSlot
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import JobContext, Notices, ServiceInit, format_job_signature
from sprayerd.jobs.catalog import Catalog
from sprayerd.jobs.diary import DiaryEntry, build_diary_entry
from sprayerd.jobs.documents import ConfiguredJob, FarmField, FieldShapes, Job, Selection

POLL_INTERVAL_S = 0.1
SAVE_INTERVAL_S = 1.0
LOAD_RETRY_S = 10.0
BOOM_TIMEOUT_S = 10.0  # for the other sections to load a job


class JobBackend(Protocol):
    def get_slots(self) -> list[SectionSlot]:
        """Empty while the main process is unresponsive."""

    def get_boom_totals(self, slots: Sequence[SectionSlot]) -> CoverageTotals: ...

    async def execute_command(self, command: OperatorCommand) -> None: ...

    def send_request(self, command: OperatorCommand, *, from_boom: bool = False) -> int: ...

    async def load_job(self, job_id: str | None, *, is_selected: bool) -> None: ...


class JobService:
    def __init__(self, backend: JobBackend, init: ServiceInit, context: JobContext) -> None:
        self.backend, self.context, self.machine = backend, context, init.machine
        self.section_name = init.boom.section if init.boom else ""
        self.peer_names = [name for name in (init.boom.sections if init.boom else ()) if name != self.section_name]
        self.catalog, self.live_map = Catalog(), LiveMap()
        self.tracker = ProgressTracker(self.catalog)
        self.tracker.begin_run(context, init.machine.job)
        self.lock = asyncio.Lock()  # held while a request reads and then changes the catalog
        self.catalog_error = ""
        self._save_error = ""
        self._was_armed = self._is_resume_pending = False
        self._failed_load: tuple[str, float] = "", -math.inf  # the catalog's revision, and the time

    @property
    def notices(self) -> Notices:
        error_message = self.catalog_error or self._save_error or self.live_map.error_message
        return {Fault.DIARY_NOT_SAVED: error_message} if error_message else {}

    @property
    def loaded_job(self) -> Job | None:
        return self.catalog.get_document(Job, self.context.job_id) if self.context.signature else None

    @property
    def selected_job(self) -> Job | None:
        selection = self.catalog.get_document(Selection, self.context.selection_id)
        job = self.catalog.get_document(Job, selection.job_id or "") if selection else None
        return job if job and job.state != "finished" else None

    def begin_run(self, init: ServiceInit) -> None:
        assert init.job
        self.context, self.machine = init.job, init.machine
        self.tracker.begin_run(init.job, init.machine.job)

    def record_status(self, section: SectionStatus, at_s: float) -> None:
        slots = [
            slot._replace(section=section) if slot.name == section.name else slot for slot in self.backend.get_slots()
        ] or [SectionSlot(section.name, section, True)]
        self.tracker.record_status(section, slots, self.backend.get_boom_totals(slots), at_s)
        self._is_resume_pending |= section.armed and not self._was_armed
        self._was_armed = section.armed

    def get_view_fields(self) -> dict[str, Any]:
        job = self.loaded_job
        return ({"job": job.name} if job else {}) | {
            "job_id": self.context.job_id,
            "job_state": job and ("paused" if job.state == "paused" else "running"),
            "catalog_revision": self.catalog.revision,
        }

    def list_online_sections(self) -> list[SectionStatus]:
        return [slot.section for slot in self.backend.get_slots() if slot.section and slot.is_online]

    def find_job(self, job_id: str) -> Job | None:
        return self.catalog.get_document(Job, job_id) or self.catalog.get_document(ConfiguredJob, job_id)

    def build_entry(self, job: Job) -> DiaryEntry:
        progress, is_loaded = self.tracker.get_progress(job.id), job.id == self.context.job_id
        return build_diary_entry(job, progress, is_loaded=is_loaded, has_flow_rate=self.machine.has_flow_rate)

    def list_entries(self) -> list[DiaryEntry]:
        jobs = [*self.catalog.list_documents(Job), *self.catalog.list_documents(ConfiguredJob)]
        return [self.build_entry(job) for job in sorted(jobs, key=lambda job: -job.sequence)]

    def check_disarmed(self, purpose: str) -> None:
        if any(section.armed for section in self.list_online_sections()):
            raise SprayerError(f"disarm the sprayer to {purpose}")

    def check_arming(self) -> None:
        if not self._is_boom_consistent():
            raise SprayerError("not every section has loaded the job yet: wait, or see the faults")

    async def start_job(self, job: Job) -> None:
        """Call this, `pause_job` and `finish_job` while holding `lock`."""
        if job.state == "finished":
            raise SprayerError(f"{job.name} is finished: create a new job")
        if self._get_signature(job) != self.context.signature:
            self.check_disarmed("start another job")
            await self.backend.load_job(job.id, is_selected=False)
        field = self.catalog.get_document(FarmField, job.field_id or "")
        await self.catalog.save(
            replace(job, state="running", field_area_ha=field.area_ha if field else None),
            Selection(id=self.context.selection_id, job_id=job.id),
        )
        await self._wait_for_boom()

    async def pause_job(self, job: Job) -> None:
        if job.state != "running":
            if job.state != "paused":
                raise SprayerError(f"{job.name} is {job.state}, so it cannot be paused")
            return
        if job.id == self.context.job_id:
            await self.backend.execute_command(OperatorCommand(time.monotonic(), "disarm"))
            self._is_resume_pending = False
        await self.catalog.save(replace(job, state="paused"))

    async def finish_job(self, job: Job) -> None:
        documents: list[Job | Selection] = [replace(job, state="finished")]
        if job.id == self.context.job_id or job == self.selected_job:
            self.check_disarmed("finish the job")
            await self.backend.load_job(None, is_selected=False)
            documents.append(Selection(id=self.context.selection_id))
        await self.catalog.save(*documents)
        await self.tracker.save()
        await self._wait_for_boom()

    async def load_selected_job(self) -> None:
        """Follow another section's selection, or a change to the loaded job's field. Call while holding `lock`."""
        job, now_s = self.selected_job, time.monotonic()
        section = next((section for section in self.list_online_sections() if section.name == self.section_name), None)
        has_fault = section and any(fault.code is Fault.JOB_NOT_LOADED for fault in section.faults)
        if not section or (self._get_signature(job) == self.context.signature and not has_fault):
            return
        if self._failed_load[0] == self.catalog.revision and now_s < self._failed_load[1] + LOAD_RETRY_S:
            return
        if section.armed:
            self.backend.send_request(OperatorCommand(now_s, "disarm"), from_boom=True)
            return
        try:
            await self.backend.load_job(job.id if job else None, is_selected=True)
        except SprayerError:  # the main process shows it as a fault
            self._failed_load = self.catalog.revision, now_s

    async def run(self) -> None:
        await asyncio.gather(self.live_map.run(), self._poll_selection(), self._save_periodically())

    async def flush(self) -> None:
        await asyncio.gather(self.live_map.flush(), self._save_progress())

    def _get_signature(self, job: Job | None) -> str:
        return format_job_signature(job.id, self.catalog.get_revision(FieldShapes, job.field_id or "")) if job else ""

    def _is_boom_consistent(self) -> bool:
        return len({section.job_signature for section in self.list_online_sections()}) <= 1

    async def _wait_for_boom(self) -> None:
        with suppress(TimeoutError):  # `sections_disagree` then shows
            async with asyncio.timeout(BOOM_TIMEOUT_S):
                while not self._is_boom_consistent():
                    await asyncio.sleep(POLL_INTERVAL_S)

    async def _poll_selection(self) -> None:
        while not self.catalog.is_loaded:
            try:
                await self.catalog.load()
                self.catalog_error = ""
            except SprayerError as error:
                self.catalog_error = str(error)
                await asyncio.sleep(LOAD_RETRY_S)
        while True:
            async with self.lock:
                await self.load_selected_job()
                is_resumed, self._is_resume_pending = self._is_resume_pending, False
                if is_resumed and (job := self.loaded_job) and job.state == "paused":
                    with suppress(SprayerError):  # saving the progress reports the same error
                        await self.catalog.save(replace(job, state="running"))
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _save_periodically(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL_S)
            await self._save_progress()

    async def _save_progress(self) -> None:
        try:
            await self.tracker.save()
            self._save_error = ""
        except SprayerError as error:
            self._save_error = str(error)
