"""The routes of products, fields and jobs."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from sprayerd.cab.jobs.geometry import build_geojson, build_outlines, measure_distance_m
from sprayerd.cab.jobs.job_service import JobService
from sprayerd.cab.jobs.progress_tracker import get_next_sequence
from sprayerd.cab.jobs.requests import (
    ID_PATTERN,
    RequestError,
    build_json_response,
    create_id,
    read_json,
    require_found,
)
from sprayerd.errors import SprayerError
from sprayerd.jobs.documents import ConfiguredJob, Document, FarmField, FieldShapes, Job, Product

PRODUCT_KEYS = Product.__struct_fields__[1:]
DIARY_KEYS = ("name", "operator", "crop", "weather", "notes")
NEW_JOB_KEYS = (*DIARY_KEYS, "field_id", "product_id", "growing", "rate_l_ha", "timezone")
MAX_NAME_LENGTH = 200


def describe_field(service: JobService, field: FarmField) -> dict[str, Any]:
    position = next(filter(None, (section.position for section in service.list_online_sections())), None)
    description = {name: getattr(field, name) for name in ("id", "name", "area_ha", "no_spray_count")}
    return description | {"distance_m": measure_distance_m(field.outlines, position) if position else None}


async def save_field_shapes(service: JobService, field: FarmField, shapes: FieldShapes) -> FarmField:
    """Call while holding the service's lock. A job that is loaded on `field` takes the new shapes at once."""
    if (job := service.selected_job) and job.field_id == field.id:
        service.check_disarmed("change the field of the loaded job")
    field = replace(
        field,
        area_ha=sum(boundary.area_ha or 0.0 for boundary in shapes.boundaries) or None,
        no_spray_count=len(shapes.no_spray),
        outlines=build_outlines(shapes.boundaries),
    )
    await service.catalog.save(shapes, field)
    await service.load_selected_job()
    return field


def create_field(service: JobService, name: object) -> FarmField:
    return _check_unique_name(service, msgspec.convert({"id": create_id(), "name": name}, FarmField))


class CatalogRoutes:
    def __init__(self, service: JobService) -> None:
        self._service, self._catalog = service, service.catalog

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/products", self._list_products),
            web.post("/api/products", self._save_product),
            web.post(f"/api/products/{ID_PATTERN}", self._save_product),
            web.delete(f"/api/products/{ID_PATTERN}", self._delete_product),
            web.get("/api/fields", self._list_fields),
            web.post("/api/fields", self._create_field),
            web.get(f"/api/fields/{ID_PATTERN}", self._get_field),
            web.post(f"/api/fields/{ID_PATTERN}", self._update_field),
            web.delete(f"/api/fields/{ID_PATTERN}", self._delete_field),
            web.get("/api/jobs", self._list_jobs),
            web.post("/api/jobs", self._create_job),
            web.get(f"/api/jobs/{ID_PATTERN}", self._get_job),
            web.post(f"/api/jobs/{ID_PATTERN}", self._update_job),
            web.delete(f"/api/jobs/{ID_PATTERN}", self._delete_job),
            web.post(f"/api/jobs/{ID_PATTERN}/{{action:start|pause|finish}}", self._change_job_state),
        ]

    def _find_document[DocumentT: Document](self, document_type: type[DocumentT], document_id: object) -> DocumentT:
        return require_found(self._catalog.get_document(document_type, str(document_id)), document_type.kind)

    def _find_job(self, request: web.Request) -> Job:
        return require_found(self._service.find_job(request.match_info["id"]), "job")

    async def _list_products(self, request: web.Request) -> web.Response:
        products = sorted(self._catalog.list_documents(Product), key=lambda product: product.name.casefold())
        return build_json_response({"products": products})

    async def _save_product(self, request: web.Request) -> web.Response:
        values = await read_json(request, PRODUCT_KEYS)
        async with self._service.lock:
            if product_id := request.match_info.get("id"):
                product = _apply_changes(self._find_document(Product, product_id), values)
            else:
                product = msgspec.convert(values | {"id": create_id()}, Product)
            await self._catalog.save(_check_unique_name(self._service, product))
        return build_json_response(product)

    async def _delete_product(self, request: web.Request) -> web.Response:
        await self._catalog.save(deleted=[(Product.kind, self._find_document(Product, request.match_info["id"]).id)])
        return build_json_response({})

    async def _list_fields(self, request: web.Request) -> web.Response:
        fields = [describe_field(self._service, field) for field in self._catalog.list_documents(FarmField)]
        fields.sort(key=lambda field: (field["distance_m"] is None, field["distance_m"] or 0, field["name"].casefold()))
        nearest_id = fields[0]["id"] if fields and fields[0]["distance_m"] is not None else None
        return build_json_response({"fields": fields, "nearest_id": nearest_id})

    async def _create_field(self, request: web.Request) -> web.Response:
        values = await read_json(request, ["name"])
        async with self._service.lock:
            field = create_field(self._service, values.get("name", ""))
            await self._catalog.save(FieldShapes(id=field.id), field)
        return build_json_response(describe_field(self._service, field))

    async def _get_field(self, request: web.Request) -> web.Response:
        field = self._find_document(FarmField, request.match_info["id"])
        shapes = await self._catalog.read_shapes(field.id)
        geometry = build_geojson(shapes.boundaries, shapes.no_spray)
        return build_json_response(describe_field(self._service, field) | {"geometry": geometry})

    async def _update_field(self, request: web.Request) -> web.Response:
        values = await read_json(request, ["name", "clear"])
        if (role := values.pop("clear", None)) not in (None, "boundary", "no_spray"):
            raise RequestError(400, f"clear must be boundary or no_spray, got {role!r:.40}")
        async with self._service.lock:
            field = _apply_changes(self._find_document(FarmField, request.match_info["id"]), values)
            _check_unique_name(self._service, field)
            if role:
                shapes = await self._catalog.read_shapes(field.id)
                shapes = replace(shapes, boundaries=()) if role == "boundary" else replace(shapes, no_spray=())
                field = await save_field_shapes(self._service, field, shapes)
            else:
                await self._catalog.save(field)
        return build_json_response(describe_field(self._service, field))

    async def _delete_field(self, request: web.Request) -> web.Response:
        async with self._service.lock:
            field = self._find_document(FarmField, request.match_info["id"])
            for job in self._catalog.list_documents(Job):
                if job.field_id == field.id and job.state != "finished":
                    raise SprayerError(f"finish or delete the job {job.name} first: it is on this field")
            await self._catalog.save(deleted=[(FarmField.kind, field.id), (FieldShapes.kind, field.id)])
        return build_json_response({})

    async def _list_jobs(self, request: web.Request) -> web.Response:
        return build_json_response({"jobs": self._service.list_entries(), "loaded_id": self._service.context.job_id})

    async def _get_job(self, request: web.Request) -> web.Response:
        return build_json_response(self._service.build_entry(self._find_job(request)))

    async def _create_job(self, request: web.Request) -> web.Response:
        values = await read_json(request, NEW_JOB_KEYS)
        if missing_keys := [key for key in ("field_id", "product_id", "growing") if not values.get(key)]:
            raise RequestError(400, f"a job needs its {' and '.join(missing_keys)}")
        async with self._service.lock:
            field = self._find_document(FarmField, values["field_id"])
            product = self._find_document(Product, values.pop("product_id"))
            values |= {
                "id": create_id(),
                "name": values.get("name") or f"{field.name}, {product.name}"[:MAX_NAME_LENGTH],
                "sequence": get_next_sequence(self._catalog),
                "field_name": field.name,
                "field_area_ha": field.area_ha,
                "rate_l_ha": values.get("rate_l_ha") or product.rate_l_ha or self._service.context.rate_l_ha,
            }
            job = replace(msgspec.convert(values, Job), product=product)
            if (
                product.min_l_ha
                and product.max_l_ha
                and not product.min_l_ha <= (job.rate_l_ha or 0) <= product.max_l_ha
            ):
                raise RequestError(
                    400, f"rate_l_ha must be {product.min_l_ha:g} to {product.max_l_ha:g}, got {job.rate_l_ha:g}"
                )
            await self._catalog.save(job)
        return build_json_response(self._service.build_entry(job))

    async def _update_job(self, request: web.Request) -> web.Response:
        values = await read_json(request, DIARY_KEYS)
        async with self._service.lock:
            await self._catalog.save(job := _apply_changes(self._find_job(request), values))
        return build_json_response(self._service.build_entry(job))

    async def _delete_job(self, request: web.Request) -> web.Response:
        async with self._service.lock:
            if (job := self._find_job(request)).state != "planned":
                raise SprayerError(f"{job.name} has been started, so it stays in the diary")
            await self._catalog.save(deleted=[(Job.kind, job.id)])
        return build_json_response({})

    async def _change_job_state(self, request: web.Request) -> web.Response:
        service = self._service
        methods = {"start": service.start_job, "pause": service.pause_job, "finish": service.finish_job}
        async with service.lock:
            if isinstance(job := self._find_job(request), ConfiguredJob):
                raise SprayerError("the configuration's job ends when the daemon stops, or when another job starts")
            await methods[request.match_info["action"]](job)
        return await self._get_job(request)


def _apply_changes[DocumentT: Document](document: DocumentT, values: Mapping[str, Any]) -> DocumentT:
    return msgspec.convert(msgspec.to_builtins(document) | values, type(document))


def _check_unique_name[NamedT: (FarmField, Product)](service: JobService, document: NamedT) -> NamedT:
    for other in service.catalog.list_documents(type(document)):
        if other.id != document.id and other.name.casefold() == document.name.casefold():
            raise SprayerError(f"there is already a {document.kind} named {other.name}")
    return document
