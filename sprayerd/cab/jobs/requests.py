"""Helpers of the job routes: bounded request bodies, and exceptions as JSON errors."""

import secrets
from collections.abc import AsyncIterator, Collection
from typing import Any

import msgspec
from aiohttp import web

from sprayerd.cab.http_server import Handler, build_error_response
from sprayerd.cab.jobs.job_service import JobService
from sprayerd.errors import SprayerError

MAX_JSON_BYTES = 16 * 1024
ID_PATTERN = "{id:[0-9a-f]{1,32}}"


class RequestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def create_id() -> str:
    return secrets.token_hex(6)


def require_found[Value](value: Value | None, description: str) -> Value:
    if value is None:
        raise RequestError(404, f"there is no such {description}")
    return value


def wrap_handler(service: JobService, handler: Handler) -> Handler:
    async def handle_errors(request: web.Request) -> web.StreamResponse:
        try:
            if not service.catalog.is_loaded:
                raise RequestError(503, service.catalog_error or "the jobs are being read")
            return await handler(request)
        except RequestError as error:
            return build_error_response(error.status, str(error))
        except msgspec.MsgspecError as error:
            return build_error_response(400, str(error).replace("`$.", "").replace("`", "")[:300])
        except SprayerError as error:
            return build_error_response(409, str(error))
        except OSError as error:
            return build_error_response(409, f"cannot use {error.filename or 'the disk'}: {error.strerror}")

    return handle_errors


async def iter_body(request: web.Request, max_bytes: int) -> AsyncIterator[bytes]:
    """The server's own limit is that of a command."""
    size_text = f"{max_bytes // 1024**2} MB" if max_bytes >= 1024**2 else f"{max_bytes // 1024} kB"
    error, size_bytes = RequestError(413, f"it is over the limit of {size_text}"), 0
    if (request.content_length or 0) > max_bytes:
        raise error
    async for chunk in request.content.iter_any():
        if (size_bytes := size_bytes + len(chunk)) > max_bytes:
            raise error
        yield chunk


async def read_json(request: web.Request, allowed_keys: Collection[str]) -> dict[str, Any]:
    body = b"".join([chunk async for chunk in iter_body(request, MAX_JSON_BYTES)])
    try:
        values = msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (RecursionError, UnicodeDecodeError) as error:
        raise RequestError(400, "send a JSON object in UTF-8") from error
    if unknown_keys := values.keys() - allowed_keys:
        raise RequestError(400, f"{min(unknown_keys)!r:.40} is not one of the keys {', '.join(allowed_keys)}")
    return {key: value.strip() if isinstance(value, str) else value for key, value in values.items()}


def build_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
