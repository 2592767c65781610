"""Boundaries and no-spray zones from an uploaded file or from a drive round them, held until they are accepted."""

import asyncio
import cmath
import math
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec
from aiohttp import web
from msgspec.structs import replace

from sprayerd.cab.jobs.catalog_routes import MAX_NAME_LENGTH, create_field, describe_field, save_field_shapes
from sprayerd.cab.jobs.geometry import M_PER_DEG, build_geojson, to_local_metres
from sprayerd.cab.jobs.job_service import JobService
from sprayerd.cab.jobs.requests import (
    ID_PATTERN,
    RequestError,
    build_json_response,
    create_id,
    iter_body,
    read_json,
    require_found,
)
from sprayerd.cab.jobs.worker import create_work_directory, run_task
from sprayerd.core.geofence.zones import MAX_POINTS, MAX_SHAPES
from sprayerd.core.status import BoomPosition
from sprayerd.errors import SprayerError
from sprayerd.jobs.documents import FarmField, NamedShape

MAX_UPLOAD_BYTES = 16 * 1024**2
READ_TIMEOUT_S = 60.0
MAX_PREVIEW_COUNT = 4
TRACK_STEP_M = 0.5
MAX_TRACK_JUMP_M = 20.0  # a longer step had no position, and is reported
MAX_CLOSING_FRACTION = 0.5  # of the length driven: three sides of a field are enough

Role = Literal["boundary", "no_spray"]


class Preview(NamedTuple):
    role: Role
    shapes: list[NamedShape]


class RecordingCommand(msgspec.Struct):
    action: Literal["start", "cancel", "finish"]
    edge: Literal["left", "centre", "right"] = "centre"
    role: Role = "boundary"


class Acceptance(msgspec.Struct):
    field_id: str | None = None
    name: str = ""
    indices: set[int] | None = None


class BoundaryRecorder:
    """The track of one point of the boom."""

    def __init__(self, role: Role, right_m: float) -> None:
        self.role, self._right_m = role, right_m
        self.points: list[tuple[float, float]] = []
        self.length_m = self.max_step_m = 0.0

    def add_position(self, position: BoomPosition) -> None:
        if position.heading_deg is None or len(self.points) >= MAX_POINTS - 1:
            return
        offset = cmath.rect(self._right_m / M_PER_DEG, -math.radians(position.heading_deg))
        point = (
            position.longitude + offset.real / math.cos(math.radians(position.latitude)),
            position.latitude + offset.imag,
        )
        step_m = self.measure_distance_m(-1, point) if self.points else 0.0
        if not self.points or step_m >= TRACK_STEP_M:
            self.points.append(point)
            self.length_m, self.max_step_m = self.length_m + step_m, max(self.max_step_m, step_m)

    def measure_distance_m(self, index: int, point: tuple[float, float]) -> float:
        return float(abs(to_local_metres((self.points[index],), *point)[0]))


class PreviewRoutes:
    def __init__(self, service: JobService) -> None:
        self.recorder: BoundaryRecorder | None = None
        self._service, self._read_lock = service, asyncio.Lock()
        self._previews: dict[str, Preview] = {}

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.put("/api/previews", self._upload_file),
            web.post(f"/api/previews/{ID_PATTERN}/accept", self._accept_preview),
            web.post("/api/boundary-recording", self._control_recording),
        ]

    def get_recording_summary(self) -> dict[str, Any] | None:
        recorder = self.recorder
        return {"point_count": len(recorder.points), "length_m": recorder.length_m} if recorder else None

    async def _upload_file(self, request: web.Request) -> web.Response:
        if (role := request.query.get("role", "boundary")) not in ("boundary", "no_spray"):
            raise RequestError(400, f"role must be boundary or no_spray, got {role!r:.40}")
        filename = PurePosixPath(request.query.get("filename", "").replace("\\", "/")).name[:MAX_NAME_LENGTH]
        content = b"".join([chunk async for chunk in iter_body(request, MAX_UPLOAD_BYTES)])
        return await self._create_preview(content, "boundary" if role == "boundary" else "no_spray", filename, [])

    async def _create_preview(self, content: bytes, role: Role, filename: str, notes: list[str]) -> web.Response:
        async with self._read_lock, create_work_directory() as directory:
            await asyncio.to_thread((directory / "upload").write_bytes, content)  # the content decides the format
            try:
                shapes, file_notes = await run_task(
                    "read_shapes",
                    READ_TIMEOUT_S,
                    directory / "upload",
                    role,
                    f"cannot use {filename or 'these shapes'}",
                )
            except SprayerError as error:
                raise RequestError(400, str(error)) from error
        preview_id, names = create_id(), {shape.name for shape in shapes}
        self._previews = dict(list(self._previews.items())[1 - MAX_PREVIEW_COUNT :]) | {
            preview_id: Preview(role, shapes)
        }
        return build_json_response(
            {
                "id": preview_id,
                "role": role,
                "name": (names.pop() if len(names) == 1 else "") or PurePosixPath(filename).stem,
                "area_ha": sum(shape.area_ha or 0.0 for shape in shapes),
                "notes": notes + file_notes,
                "geometry": build_geojson(shapes, ()) if role == "boundary" else build_geojson((), shapes),
            }
        )

    async def _accept_preview(self, request: web.Request) -> web.Response:
        role, shapes = require_found(self._previews.get(request.match_info["id"]), "preview; upload the file again")
        acceptance = msgspec.convert(await read_json(request, Acceptance.__struct_fields__), Acceptance)
        if (indices := acceptance.indices) is not None:
            if not indices or not indices <= set(range(len(shapes))):
                raise RequestError(400, f"indices must be one or more of 0 to {len(shapes) - 1}")
            shapes = [shapes[index] for index in sorted(indices)]
        service = self._service
        async with service.lock:
            if acceptance.field_id:
                field = require_found(service.catalog.get_document(FarmField, acceptance.field_id), "field")
            else:
                field = create_field(service, acceptance.name)
            stored = await service.catalog.read_shapes(field.id)
            if role == "boundary":
                stored = replace(stored, boundaries=tuple(shapes))
            else:
                stored = replace(stored, no_spray=tuple(dict.fromkeys([*stored.no_spray, *shapes])))
            all_shapes = [named.shape for named in stored.boundaries + stored.no_spray]
            lines = [line for shape in all_shapes for line in (shape.outline, *shape.holes)]
            if len(lines) > MAX_SHAPES or sum(map(len, lines)) > MAX_POINTS:
                raise SprayerError(f"a field may have {MAX_POINTS:,} points and {MAX_SHAPES:,} shapes in all")
            field = await save_field_shapes(service, field, stored)
        return build_json_response(describe_field(service, field))

    async def _control_recording(self, request: web.Request) -> web.Response:
        command = msgspec.convert(await read_json(request, RecordingCommand.__struct_fields__), RecordingCommand)
        if command.action == "finish":
            return await self._finish_recording()
        self.recorder = self._create_recorder(command) if command.action == "start" else None
        return build_json_response({})

    def _create_recorder(self, command: RecordingCommand) -> BoundaryRecorder:
        slots = self._service.backend.get_slots()
        sections = [slot.section for slot in slots if slot.section]
        if not any(section.position for section in sections if section.name == self._service.section_name):
            raise SprayerError("there is no GNSS position to record")
        if command.edge != "centre" and len(sections) < len(slots):
            raise SprayerError("a section has not answered, so the boom's width is unknown")
        left_m = min(section.left_edge_m for section in sections)
        right_m = max(section.right_edge_m for section in sections)
        return BoundaryRecorder(command.role, {"left": left_m, "centre": 0.0, "right": right_m}[command.edge])

    async def _finish_recording(self) -> web.Response:
        if not (recorder := self.recorder):
            raise SprayerError("no boundary is being recorded")
        points = recorder.points
        closing_m = recorder.measure_distance_m(0, points[-1]) if len(points) > 2 else math.inf
        if closing_m > MAX_CLOSING_FRACTION * recorder.length_m:
            raise SprayerError("the track does not enclose an area yet: drive on towards its start")
        gaps_m = {"between the end and the start": closing_m, "where there was no position": recorder.max_step_m}
        notes = [
            f"{gap_m:.0f} m is a straight line, {where}" for where, gap_m in gaps_m.items() if gap_m > MAX_TRACK_JUMP_M
        ]
        content = msgspec.json.encode({"type": "Polygon", "coordinates": [[*points, points[0]]]})
        response = await self._create_preview(content, recorder.role, "", notes)
        self.recorder = None
        return response
