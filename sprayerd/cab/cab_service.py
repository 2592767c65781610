"""Runs the cab page and, on a wide boom, the cluster link, in the service process."""

import asyncio
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sprayerd.cab.access import load_token
from sprayerd.cab.camera_images import CameraImage, CameraImageRenderer
from sprayerd.cab.jobs.job_host import JobHost
from sprayerd.cab.learning_host import LearningHost
from sprayerd.cab.server import serve_page
from sprayerd.cab.setup.entry_routes import list_setup_entry_routes
from sprayerd.cab.view import SectionSlot, build_view, sum_boom_totals
from sprayerd.cluster.section_status import SectionStatus, SectionStatusBuilder
from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import Observation, OperatorCommand, ValveEdgesFired
from sprayerd.core.faults import Fault
from sprayerd.core.spray_settings import get_score_threshold
from sprayerd.errors import SprayerError
from sprayerd.ipc.command_policy import COMMAND_TTL_S
from sprayerd.ipc.service_messages import (
    CommandRequest,
    CommandResponse,
    JobRequest,
    Notices,
    RelayedCommand,
    SectionOutage,
    ServiceInit,
    ServiceMessage,
    Snapshot,
    StepResult,
    StreamItem,
    SyncMarker,
)

if TYPE_CHECKING:
    from sprayerd.cluster.node_link import NodeLink

SNAPSHOT_TIMEOUT_S = 0.6
MAX_IMAGE_AGE_S = 3.0
RETRY_S = 1.0
JOB_LOAD_TIMEOUT_S = 60.0
FLUSH_TIMEOUT_S = 1.5
CONFIRMATION_POLL_S = 0.05
NOZZLE_ACTIONS = ("prime", "switch_off", "switch_on")
UNRESPONSIVE_MESSAGE = "the sprayer's main program does not answer"


def _get_cab_job_id(service_init: ServiceInit) -> str:
    return service_init.job.job_id if service_init.job and service_init.job.signature else ""


class CabService:
    def __init__(self, service_init: ServiceInit, send_message: Callable[[ServiceMessage], None]) -> None:
        self.snapshot: Snapshot | None = None
        self.url: str | None = None
        self.token: str | None = None
        self.image_renderer = CameraImageRenderer(service_init.machine.camera_count, self._on_image_rendered)
        self._service_init, self._send_message, self._loop = service_init, send_message, asyncio.get_running_loop()
        self._name = service_init.boom.section if service_init.boom else ""
        self._status_builder = SectionStatusBuilder(self._name, service_init)
        self._section: SectionStatus | None = None
        self._images: dict[tuple[str, int], CameraImage] = {}
        self._request_ids = itertools.count()
        self._pending_responses: dict[int, asyncio.Future[str]] = {}
        self._pending_disarm_ids: set[int] = set()
        self._received_disarm_s = -math.inf
        self._page_error = ""
        self.learning_host = LearningHost(service_init.machine.frame_widths_m, self._is_disarmed)
        self._link: NodeLink | None = None
        if service_init.boom:
            from sprayerd.cluster import node_link

            self._link = node_link.NodeLink(
                service_init.boom, send_message, self._execute_cluster_command, self._store_image
            )
            self._link.begin_run(_get_cab_job_id(service_init))
        self.closing_recorders: list[threading.Thread] = []  # of earlier runs
        self._job_host = (
            JobHost(self, service_init, self._link, send_message, self.closing_recorders) if service_init.job else None
        )

    @property
    def notices(self) -> Notices:
        page_notices = {Fault.CAB_UNAVAILABLE: self._page_error} if self._page_error else {}
        job_notices = self._job_host.service.notices if self._job_host else {}
        return page_notices | job_notices | (self._link.notices if self._link else {})

    @property
    def job_id(self) -> str | None:
        return self._link.node.job_id if self._link else None

    @property
    def section_outages(self) -> tuple[SectionOutage, ...]:
        return tuple(self._link.outage_tracker.outages.values()) if self._link else ()

    @property
    def delivered_disarm_s(self) -> float:
        return -math.inf if self._link and self._link.node.has_pending_disarm else self._received_disarm_s

    async def run(self) -> None:
        await asyncio.gather(
            self._serve_page(),
            self._run_link(),
            self.learning_host.run(),
            asyncio.to_thread(self.image_renderer.run),
            *([self._job_host.run()] if self._job_host else []),
        )

    async def flush(self) -> None:
        """Store the diary and the map, after the daemon has exited."""
        if self._job_host:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._job_host.service.flush(), FLUSH_TIMEOUT_S)

    def put_item(self, item: StreamItem | ServiceInit | CommandResponse | RelayedCommand | SyncMarker) -> None:
        """Called on the thread that reads the daemon's socket."""
        if isinstance(item, StepResult):
            if isinstance(item.event, Observation):
                self.image_renderer.put_observation(item.event)
            elif isinstance(item.event, ValveEdgesFired):
                self._status_builder.record_edges(item.event)
            if self._job_host and self._job_host.is_relevant(item):
                self._loop.call_soon_threadsafe(self._job_host.record_step, item)
        elif isinstance(item, ServiceInit):
            self._status_builder = SectionStatusBuilder(self._name, item)
            self._loop.call_soon_threadsafe(self._begin_run, item)
        elif isinstance(item, Snapshot):
            self.learning_host.speed_mps = abs(item.status.speed_kmh or 0) / 3.6
            self.image_renderer.threshold = get_score_threshold(item.status.sensitivity)
            outages_m2 = self._link.outage_tracker.areas_m2 if self._link else {}
            self._section, self.snapshot = replace(self._status_builder.build_status(item), outages_m2=outages_m2), item
            if self._job_host:
                self._loop.call_soon_threadsafe(self._job_host.record_status, self._section, item.at_s)
        elif isinstance(item, CommandResponse):
            self._loop.call_soon_threadsafe(self._on_response, item)
        elif isinstance(item, RelayedCommand):
            self._loop.call_soon_threadsafe(self._relay_command, item.command)
        elif isinstance(item, SyncMarker):
            self._loop.call_soon_threadsafe(self._loop.call_at, item.at_s, self._send_message, item)

    def get_view(self) -> dict[str, Any] | None:
        if not (slots := self.get_slots()):
            return None
        now_s = self.image_renderer.last_viewed_s = time.monotonic()
        if self._link:
            self._link.last_viewed_s = now_s
        view = build_view(slots, self._link.node.previous_totals if self._link else {})
        view |= {"jobs_enabled": bool(self._job_host)} | (self._job_host.get_view_fields() if self._job_host else {})
        for section in view["sections"]:
            images = [self._images.get((section["name"], camera)) for camera in range(section["cameras"])]
            # The page detects a new image by its timestamp.
            section["cameras"] = [
                image.created_s if image and now_s - image.created_s < MAX_IMAGE_AGE_S else None for image in images
            ]
        return view | {"at_s": now_s}

    def get_slots(self) -> list[SectionSlot]:
        if not (local_section := self._get_local_section()):
            return []
        if self._link:
            return self._link.node.get_slots(local_section, time.monotonic())
        return [SectionSlot(self._name, local_section, True)]

    def get_boom_totals(self, slots: Sequence[SectionSlot]) -> CoverageTotals:
        return sum_boom_totals(slots, self._link.node.previous_totals if self._link else {})

    def get_image(self, section_index: int, camera_index: int) -> bytes | None:
        names = dict(enumerate(self._service_init.boom.sections if self._service_init.boom else [self._name]))
        image = self._images.get((names[section_index], camera_index)) if section_index in names else None
        return image.jpeg if image else None

    async def execute_command(self, command: OperatorCommand, section_index: int | None = None) -> None:
        """`command.at_s` is its issue time."""
        if command.action == "arm" and self._job_host:
            self._job_host.service.check_arming()
        if command.action in NOZZLE_ACTIONS:
            await self._execute_nozzle_command(command, section_index)
        else:
            await self._execute_local_command(command)

    async def load_job(self, job_id: str | None, *, is_selected: bool) -> None:
        request_id = next(self._request_ids)
        response = self._pending_responses[request_id] = self._loop.create_future()
        self._send_message(JobRequest(request_id, job_id, is_selected))
        await asyncio.wait([response], timeout=JOB_LOAD_TIMEOUT_S)
        if error_message := response.result() if response.done() else UNRESPONSIVE_MESSAGE:
            raise SprayerError(error_message)

    def _begin_run(self, service_init: ServiceInit) -> None:
        if self._link:
            self._link.begin_run(_get_cab_job_id(service_init))
        if self._job_host:
            self._job_host.service.begin_run(service_init)

    async def _execute_nozzle_command(self, command: OperatorCommand, section_index: int | None) -> None:
        """Another section's part counts as done once its status shows it."""
        if not (slots := self.get_slots()):
            raise SprayerError(UNRESPONSIVE_MESSAGE)
        if section_index is not None:
            if section_index >= len(slots):
                raise SprayerError(f"section must be 1 to {len(slots)}, got {section_index + 1}")
            slots = [slots[section_index]]
        elif command.nozzles and len(slots) > 1:
            raise SprayerError("name the section that the nozzles are in")
        if not 0 <= time.monotonic() - command.at_s < COMMAND_TTL_S:
            raise SprayerError(f"{command.action} expired before it arrived (limit {COMMAND_TTL_S:g} s): try again")
        for section in (slot.section for slot in slots if slot.section and slot.is_online):
            if max(command.nozzles or [0]) >= len(section.nozzles):
                raise SprayerError(f"nozzles must be from 1 to {len(section.nozzles)}")
            if command.action == "prime" and not section.armed and section.name != self._name:
                raise SprayerError(f"section {section.name} is disarmed: arm it first")
        remote_names = {slot.name for slot in slots} - {self._name}
        if len(remote_names) < len(slots):
            await self._execute_local_command(command)
        if not (remote_names and self._link):
            return
        if command.action == "prime" and command.at_s <= self._link.node.disarmed_s:
            raise SprayerError("prime was cancelled by a Disarm")
        now_s = time.monotonic()
        self._link.announce_command(replace(command, at_s=now_s), slots[0].name if len(slots) == 1 else "")
        while remote_names and time.monotonic() < now_s + COMMAND_TTL_S:
            await asyncio.sleep(CONFIRMATION_POLL_S)
            remote_names -= {
                slot.name for slot in self.get_slots() if slot.section and slot.section.shows_effect_of(command)
            }
        if remote_names:
            raise SprayerError(f"section {', '.join(sorted(remote_names))} did not confirm {command.action}")

    async def _execute_local_command(self, command: OperatorCommand) -> None:
        """A Disarm stays queued for the main process even if this times out."""
        is_disarm = command.action == "disarm"
        if not (is_disarm or self._get_local_section()):
            raise SprayerError(UNRESPONSIVE_MESSAGE)
        if is_disarm and self._link:
            self._link.announce_command(command)  # the other sections must not wait for this one's main process
        response = self._pending_responses[self.send_request(command)] = self._loop.create_future()
        await asyncio.wait([response], timeout=COMMAND_TTL_S)
        if not response.done():
            outcome = "the Disarm is queued until it resumes" if is_disarm else f"{command.action} expired"
            raise SprayerError(f"{UNRESPONSIVE_MESSAGE}, so {outcome}")
        if error_message := response.result():
            raise SprayerError(error_message)

    def send_request(self, command: OperatorCommand, *, from_boom: bool = False) -> int:
        request_id = next(self._request_ids)
        if command.action == "disarm":
            self._pending_disarm_ids.add(request_id)
        self._send_message(CommandRequest(request_id, command, from_boom, self._received_disarm_s))
        return request_id

    def _relay_command(self, command: OperatorCommand) -> None:
        if command.action == "disarm":
            self._received_disarm_s = command.at_s
        # An Arm that is relayed before a Disarm's response was executed before that Disarm.
        if self._link and not (command.action == "arm" and self._pending_disarm_ids):
            self._link.announce_command(command)

    def _get_local_section(self) -> SectionStatus | None:
        return self._section if self.snapshot and time.monotonic() - self.snapshot.at_s < SNAPSHOT_TIMEOUT_S else None

    def _is_disarmed(self) -> bool:
        return self.snapshot is not None and self.snapshot.status.state == "disarmed"

    def _on_response(self, response: CommandResponse) -> None:
        self._pending_disarm_ids.discard(response.request_id)
        if future := self._pending_responses.pop(response.request_id, None):
            future.set_result(response.error_message)

    def _execute_cluster_command(self, command: OperatorCommand) -> None:
        self.send_request(command, from_boom=True)

    def _store_image(self, section: str, camera: int, jpeg: bytes) -> None:
        self._images[section, camera] = CameraImage(time.monotonic(), jpeg)

    def _on_image_rendered(self, camera: int, jpeg: bytes) -> None:
        self._store_image(self._name, camera, jpeg)
        if self._link:
            self._loop.call_soon_threadsafe(self._link.publish_image, camera, jpeg)

    async def _run_link(self) -> None:
        if self._link:
            await self._link.run(self._get_local_section, self.image_renderer)

    async def _serve_page(self) -> None:
        config = self._service_init.cab
        while config.enabled:
            try:
                self.token = await asyncio.to_thread(load_token, config.token_file) if config.token_file else None
                routes = [*self.learning_host.list_routes(), *list_setup_entry_routes(self)]
                routes += self._job_host.list_routes() if self._job_host else []
                async with serve_page(self, config, self.token, routes) as self.url:
                    self._page_error = ""
                    await asyncio.Event().wait()
            except SprayerError as error:
                self._page_error = str(error)
            except OSError as error:
                location = error.filename or f"{config.listen} port {config.port}"
                self._page_error = f"{location}: {os.strerror(error.errno or 0).lower()}"
            await asyncio.sleep(RETRY_S)
