"""The routes of the live map and of the tank mix."""

import math

from aiohttp import web

from sprayerd.cab.jobs.geometry import MAX_DISPLAY_POINT_COUNT, build_geojson, decimate_line
from sprayerd.cab.jobs.job_service import JobService
from sprayerd.cab.jobs.preview_routes import PreviewRoutes
from sprayerd.cab.jobs.requests import RequestError, build_json_response, require_found
from sprayerd.jobs.diary import get_concentration
from sprayerd.jobs.documents import FarmField, FieldShapes, NamedShape
from sprayerd.jobs.tank_mix import MixInputs, compute_tank_mix

MAX_AREA_HA = 100_000


class MapRoutes:
    def __init__(self, service: JobService, previews: PreviewRoutes) -> None:
        self._service, self._previews = service, previews
        self._scouting_origins: dict[tuple[str, float], tuple[float, float]] = {}  # by section and run

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/map", self._get_summary),
            web.get("/api/map/geometry", self._get_geometry),
            web.get("/api/map/tile/{zoom:[0-9]{1,2}}/{x:[0-9]{1,7}}/{y:[0-9]{1,7}}", self._get_tile),
            web.get("/api/tank-mix", self._get_tank_mix),
            web.post("/api/tank-mix/scout", self._restart_scouting),
        ]

    def _get_job_id(self, request: web.Request) -> str:
        loaded_id = self._service.context.job_id
        job_id = request.query.get("job", loaded_id)
        return job_id if job_id == loaded_id else require_found(self._service.find_job(job_id), "job").id

    def _get_field_id(self, job_id: str) -> str:
        job = self._service.find_job(job_id)
        return (job and job.field_id) or ""

    async def _get_summary(self, request: web.Request) -> web.Response:
        service, job_id, recorder = self._service, self._get_job_id(request), self._previews.recorder
        summary = await service.live_map.get_summary(job_id, int(_read_number(request, "since", 2**53) or 0))
        shapes_revision = service.catalog.get_revision(FieldShapes, self._get_field_id(job_id))
        track = decimate_line(tuple(recorder.points), MAX_DISPLAY_POINT_COUNT) if recorder and recorder.points else ()
        geometry_revision = f"{job_id}/{shapes_revision}/{service.context.signature}"
        return build_json_response(summary | {"geometry_revision": geometry_revision, "track": track})

    async def _get_geometry(self, request: web.Request) -> web.Response:
        job_id, context = self._get_job_id(request), self._service.context
        if job_id != context.job_id:
            shapes = await self._service.catalog.read_shapes(self._get_field_id(job_id))
            return build_json_response(build_geojson(shapes.boundaries, shapes.no_spray))
        groups = (context.zones.boundaries, context.zones.no_spray) if context.zones else ((), ())
        return build_json_response(build_geojson(*([NamedShape(shape) for shape in group] for group in groups)))

    async def _get_tile(self, request: web.Request) -> web.Response:
        zoom, x, y = (int(request.match_info[key]) for key in ("zoom", "x", "y"))
        png = await self._service.live_map.render_tile(self._get_job_id(request), zoom, x, y)
        return web.Response(body=png, content_type="image/png") if png else web.Response(status=204)

    async def _get_tank_mix(self, request: web.Request) -> web.Response:
        service, slots = self._service, self._service.backend.get_slots()
        if not (sections := service.list_online_sections()):
            raise RequestError(503, "the sprayer's main program does not answer")
        section, job = next(section for section in sections if section.name == service.section_name), service.loaded_job
        field = service.catalog.get_document(FarmField, self._get_field_id(service.context.job_id))
        origins = [self._scouting_origins.get((section.name, section.run), (0.0, 0.0)) for section in sections]
        mix = compute_tank_mix(
            MixInputs(
                service.backend.get_boom_totals(slots),
                section.mode,
                section.dose.rate_l_ha,
                section.dose.blanket_l_ha,
                get_concentration(job) if job else None,
                field.area_ha if field else None,
                section.tank_l,
                min((section.tank_left_l for section in sections if section.tank_left_l is not None), default=None),
                sum(section.scouted_m2 for section in sections) - sum(origin[0] for origin in origins),
                sum(section.scouted_target_m2 for section in sections) - sum(origin[1] for origin in origins),
                _read_number(request, "area_ha", MAX_AREA_HA),
                _read_number(request, "sprayed_pct", 100),
            )
        )
        return build_json_response(mix._asdict() | {"product_unit": job and job.product and job.product.dose_unit})

    async def _restart_scouting(self, request: web.Request) -> web.Response:
        self._scouting_origins = {
            (section.name, section.run): (section.scouted_m2, section.scouted_target_m2)
            for section in self._service.list_online_sections()
        }
        return await self._get_tank_mix(request)


def _read_number(request: web.Request, name: str, max_value: float) -> float | None:
    if not (text := request.query.get(name)):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= max_value:
        raise RequestError(400, f"{name} must be a number from 0 to {max_value:g}, got {text!r:.40}")
    return value
