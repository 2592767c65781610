"""The running daemon's routes for the set-up page."""

import time

from aiohttp import web

from sprayerd.cab.http_server import build_error_response
from sprayerd.cab.server import CabBackend
from sprayerd.core.events import OperatorCommand
from sprayerd.errors import SprayerError


def list_setup_entry_routes(backend: CabBackend) -> list[web.RouteDef]:
    def is_boom_disarmed() -> bool:
        return (backend.get_view() or {}).get("state") == "disarmed"

    async def get_state(request: web.Request) -> web.Response:
        return web.json_response({"is_active": False, "is_disarmed": is_boom_disarmed()})

    async def start_setup(request: web.Request) -> web.Response:
        try:
            if not is_boom_disarmed():
                raise SprayerError("disarm the sprayer to start set-up")
            await backend.execute_command(OperatorCommand(time.monotonic(), "setup"))
        except SprayerError as error:
            return build_error_response(409, str(error))
        return await get_state(request)

    return [web.get("/api/setup", get_state), web.post("/api/setup/start", start_setup)]
