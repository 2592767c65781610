"""Connects the job service and its routes to the daemon's stream, and to the other sections of a boom."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from aiohttp import web

from sprayerd.cab.jobs.catalog_routes import CatalogRoutes
from sprayerd.cab.jobs.download_routes import DownloadRoutes
from sprayerd.cab.jobs.job_service import JobBackend, JobService
from sprayerd.cab.jobs.map_routes import MapRoutes
from sprayerd.cab.jobs.preview_routes import PreviewRoutes
from sprayerd.cab.jobs.requests import wrap_handler
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.core.events import GroundCovered, OperatorCommand, Position
from sprayerd.ipc.service_messages import ServiceInit, StepResult

if TYPE_CHECKING:
    from sprayerd.cab.http_server import Handler
    from sprayerd.cab.jobs.boom_link import BoomLink
    from sprayerd.cluster.node_link import NodeLink


class JobHost:
    def __init__(
        self,
        backend: JobBackend,
        init: ServiceInit,
        link: NodeLink | None,
        send_event: Callable[[GroundCovered], None],
        closing_recorders: list[threading.Thread],
    ) -> None:
        assert init.job
        self.service = JobService(backend, init, init.job)
        self._previews, self._closing_recorders = PreviewRoutes(self.service), closing_recorders
        self._boom_link: BoomLink | None = None
        if link:
            from sprayerd.cab.jobs import boom_link

            self._boom_link = boom_link.BoomLink(link, self.service, send_event, self._wait_for_recorders)

    @staticmethod
    def is_relevant(step: StepResult) -> bool:
        return bool(step.swaths) or isinstance(step.event, Position | OperatorCommand)

    def record_step(self, step: StepResult) -> None:
        if isinstance(step.event, Position | OperatorCommand):
            self.service.tracker.record_event(step.event)
        if step.swaths:
            self.service.live_map.add_swaths(self.service.context.job_id, step.swaths)
            if self._boom_link:
                self._boom_link.add_swaths(step.swaths)

    def record_status(self, section: SectionStatus, at_s: float) -> None:
        self.service.record_status(section, at_s)
        if self._previews.recorder and section.position:
            self._previews.recorder.add_position(section.position)

    def get_view_fields(self) -> dict[str, Any]:
        return self.service.get_view_fields() | {"boundary_recording": self._previews.get_recording_summary()}

    def list_routes(self) -> list[web.RouteDef]:
        service, fetch_extracts = self.service, self._boom_link.fetch_extracts if self._boom_link else None
        routes = [
            *CatalogRoutes(service).list_routes(),
            *self._previews.list_routes(),
            *MapRoutes(service, self._previews).list_routes(),
            *DownloadRoutes(service, self._wait_for_recorders, fetch_extracts).list_routes(),
        ]
        return [
            web.route(route.method, route.path, wrap_handler(service, cast("Handler", route.handler)), **route.kwargs)
            for route in routes
        ]

    async def run(self) -> None:
        await asyncio.gather(self.service.run(), *([self._boom_link.run()] if self._boom_link else []))

    async def _wait_for_recorders(self) -> None:
        """The recording of a job that has just ended may not be closed yet."""
        for thread in list(self._closing_recorders):
            if thread.is_alive():
                await asyncio.to_thread(thread.join)
