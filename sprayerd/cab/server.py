"""The cab page's API. Clients poll, so no data is buffered for a stalled one."""

import asyncio
import json
import math
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, Protocol

import msgspec
from aiohttp import web

from sprayerd.cab import metrics
from sprayerd.cab.http_server import build_error_response, serve_routes
from sprayerd.config.cab import CabConfig
from sprayerd.core.events import OperatorCommand
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import parse_min_weed_mm, parse_sensitivity
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import Snapshot

# `tcpi_last_data_recv` of Linux's `struct tcp_info`, in milliseconds. It is exact to one timer tick.
TCP_INFO_IDLE_MS = struct.Struct("52xI")
MAX_KERNEL_TICK_S = 0.01
STALL_CHECK_S = 0.1
MIN_STALL_S = 0.5
TLS_HANDSHAKE_S = 0.5
_SETTING_PARSERS = {"sensitivity": parse_sensitivity, "min_weed_mm": parse_min_weed_mm}
_Number = Annotated[int, msgspec.Meta(ge=1, le=1024)]  # of a section or a nozzle
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_NOZZLE_KEYS = {"section": _Number, "nozzles": Annotated[list[_Number], msgspec.Meta(min_length=1)]}
# The type of each key of each action, other than those of `_SETTING_PARSERS`.
_KEY_TYPES: dict[str, dict[str, Any]] = {
    "arm": {},
    "disarm": {},
    "set": {"mode": Mode, "rate_l_ha": _Amount, "blanket_l_ha": _Amount, "overlap_shutoff": bool},
    "refill": {"litres": _Amount},
    "prime": _NOZZLE_KEYS | {"seconds": _Amount},
    "switch_off": _NOZZLE_KEYS,
    "switch_on": _NOZZLE_KEYS,
}


class CabBackend(Protocol):
    snapshot: Snapshot | None

    def get_view(self) -> dict[str, Any] | None:
        """Return None if the daemon's last snapshot is stale."""

    def get_image(self, section_index: int, camera_index: int) -> bytes | None: ...

    async def execute_command(self, command: OperatorCommand, section_index: int | None = None) -> None:
        """`section_index` applies to the actions that take nozzles; None is every section."""


def parse_command(body: bytes, arrived_s: float) -> tuple[OperatorCommand, int | None]:
    """Return the command and the index of its section, if it names one.

    The command's `at_s` is the body's `seen_s`, or else `arrived_s`. The main process checks its age.
    """
    try:
        fields = json.loads(body)
        seen_s, action = fields.pop("seen_s", None), fields.pop("action")
    except ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise ValueError('send a JSON object with an "action"') from None
    if action not in list(_KEY_TYPES):
        raise ValueError(f"action must be one of {', '.join(_KEY_TYPES)}, got {action!r:.40}")
    if action == "disarm":
        return OperatorCommand(arrived_s, action), None
    for key, value in fields.items():
        if action == "set" and key in _SETTING_PARSERS:
            try:
                fields[key] = _SETTING_PARSERS[key](value)
            except SprayerError as error:
                raise ValueError(str(error)) from None
        else:
            try:
                fields[key] = msgspec.convert(value, _KEY_TYPES[action][key])
            except KeyError, msgspec.ValidationError:
                raise ValueError(f"{action} does not take {key!r:.40} = {value!r:.40}") from None
    if action == "prime" and "seconds" not in fields:
        raise ValueError("prime needs its seconds")
    section_index = fields.pop("section") - 1 if "section" in fields else None
    if "nozzles" in fields:
        fields["nozzles"] = tuple(number - 1 for number in fields["nozzles"])
    if seen_s is None:
        return OperatorCommand(arrived_s, action, **fields), section_index
    if type(seen_s) not in (int, float) or not abs(seen_s) <= sys.float_info.max:
        raise ValueError(f"seen_s must be the at_s of a recent state, got {seen_s!r:.40}")
    return OperatorCommand(float(seen_s), action, **fields), section_index


class _ArrivalClock:
    """Timestamps a request at its kernel arrival, which precedes its handler if this process stalled."""

    def __init__(self) -> None:
        self._stall_start_s = self._stall_end_s = -math.inf

    async def monitor_stalls(self) -> None:
        while True:
            start_s = time.monotonic()
            await asyncio.sleep(STALL_CHECK_S)
            if (end_s := time.monotonic()) - start_s > MIN_STALL_S:
                self._stall_start_s, self._stall_end_s = start_s, end_s

    def get_arrival_s(self, request: web.Request) -> float:
        now_s = time.monotonic()
        # A TLS client waits in its handshake, and sends the request only after the stall.
        if request.secure and now_s < self._stall_end_s + TLS_HANDSHAKE_S:
            return self._stall_start_s
        with suppress(OSError):
            if connection := request.get_extra_info("socket"):
                tcp_info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO_IDLE_MS.size)
                idle_ms: int = TCP_INFO_IDLE_MS.unpack(tcp_info)[0]
                return now_s - max(0.0, idle_ms / 1000 - MAX_KERNEL_TICK_S)
        return -math.inf  # the client has disconnected, so only a Disarm is still valid


class _RequestHandlers:
    def __init__(self, backend: CabBackend, clock: _ArrivalClock) -> None:
        self._backend, self._clock = backend, clock

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/state", self._handle_state),
            web.get(r"/api/picture/{section:[0-9]{1,3}}/{camera:[0-9]{1,3}}", self._handle_image),
            web.post("/api/command", self._handle_command),
            web.get("/metrics", self._handle_metrics),
        ]

    async def _handle_state(self, request: web.Request) -> web.Response:
        view = self._backend.get_view()
        return (
            web.json_response(view) if view else build_error_response(503, "the sprayer's main program does not answer")
        )

    async def _handle_image(self, request: web.Request) -> web.Response:
        jpeg = self._backend.get_image(*(int(request.match_info[key]) - 1 for key in ("section", "camera")))
        return (
            web.Response(body=jpeg, content_type="image/jpeg")
            if jpeg
            else build_error_response(404, "no image for this section and camera")
        )

    async def _handle_command(self, request: web.Request) -> web.Response:
        arrived_s = self._clock.get_arrival_s(request)
        try:
            await self._backend.execute_command(*parse_command(await request.read(), arrived_s))
        except SprayerError as error:
            return build_error_response(409, str(error))
        except ValueError as error:
            return build_error_response(400, str(error))
        return await self._handle_state(request)

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        if not (snapshot := self._backend.snapshot):
            return build_error_response(503, "the sprayer is starting")
        body = metrics.format_metrics(snapshot, time.monotonic())
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


@asynccontextmanager
async def serve_page(
    backend: CabBackend, config: CabConfig, token: str | None, extra_routes: Sequence[web.RouteDef] = ()
) -> AsyncIterator[str]:
    """Serve the page and yield its local URL. Raise OSError if the port is in use."""
    clock = _ArrivalClock()
    monitor = asyncio.create_task(clock.monitor_stalls())
    try:
        async with serve_routes([*_RequestHandlers(backend, clock).list_routes(), *extra_routes], config, token) as url:
            yield url
    finally:
        monitor.cancel()
