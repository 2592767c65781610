"""Serves the set-up page while the daemon is stopped."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Literal

import msgspec
from aiohttp import web

from sprayerd.cab.access import load_token
from sprayerd.cab.http_server import build_error_response, serve_routes
from sprayerd.cab.server import parse_command
from sprayerd.cab.setup.task_process import TaskProcess
from sprayerd.commissioning.measured_values import OUTPUT_DIRECTORY_NAME
from sprayerd.config.cab import CabConfig
from sprayerd.config.file import load_config_file
from sprayerd.errors import SprayerError

IDLE_TIMEOUT_S = 900.0  # without a request; then the daemon starts again
POLL_INTERVAL_S = 0.1
IN_SETUP_MESSAGE = "the sprayer is in set-up, and does not spray"


class SetupCommand(msgspec.Struct):
    action: Literal["run", "answer", "stop", "finish"]
    task: str = ""
    prompt_id: float = 0.0
    answer: str = ""


class SetupServer:
    def __init__(self, config_path: Path, camera_count: int) -> None:
        self._config_path = config_path
        self._titles = {f"camera{number}": f"Camera {number}" for number in range(1, camera_count + 1)}
        self._titles |= {"nozzles": "Nozzle test", "model": "Model", "calibration": "Calibration"}
        self._task: TaskProcess | None = None
        self._task_lock = asyncio.Lock()
        self._last_request_s = time.monotonic()
        self._is_finished = False

    async def serve(self, cab: CabConfig, is_stopping: Callable[[], bool]) -> None:
        """Return when the operator finishes, after `IDLE_TIMEOUT_S`, or once `is_stopping` returns True."""
        routes = [
            web.get("/api/setup", self._handle_state),
            web.post("/api/setup/command", self._handle_command),
            web.get("/api/setup/image", self._handle_image),
            web.get("/api/setup/sheets/{name}", self._handle_sheets),
            web.post("/api/command", self._handle_cab_command),
            web.route("*", "/api/{path:.*}", self._handle_other_request),
        ]
        token = load_token(cab.token_file) if cab.token_file else None
        async with AsyncExitStack() as stack:
            is_listening = False
            while not (self._is_finished or is_stopping() or time.monotonic() > self._last_request_s + IDLE_TIMEOUT_S):
                if not is_listening:
                    with suppress(OSError):  # the service process may still hold the port
                        is_listening = bool(await stack.enter_async_context(serve_routes(routes, cab, token)))
                await asyncio.sleep(POLL_INTERVAL_S)
            self._is_finished = True
            await self._stop_task()

    def _find_sheets(self) -> dict[str, Path]:
        return {path.name: path for path in sorted((self._config_path.parent / OUTPUT_DIRECTORY_NAME).glob("*.pdf"))}

    async def _stop_task(self) -> None:
        async with self._task_lock:
            if self._task:
                await self._task.stop()

    async def _start_task(self, name: str) -> None:
        async with self._task_lock:
            if name not in self._titles:
                raise SprayerError(f"task must be one of {', '.join(self._titles)}, got {name!r:.40}")
            if self._is_finished or (self._task and self._task.is_running):
                raise SprayerError("set-up is ending" if self._is_finished else "another task is running")
            self._task = await TaskProcess.start(self._config_path, name, self._titles[name])

    async def _handle_state(self, request: web.Request) -> web.Response:
        self._last_request_s = time.monotonic()
        return web.json_response(
            {
                "is_active": True,
                "tasks": list(self._titles.items()),
                "task": self._task and self._task.get_state(),
                "sheets": list(self._find_sheets()),
            }
        )

    async def _handle_command(self, request: web.Request) -> web.Response:
        try:
            command = msgspec.json.decode(await request.read(), type=SetupCommand)
            if command.action == "run":
                await self._start_task(command.task)
            elif command.action == "answer" and self._task:
                self._task.send_answer(command.prompt_id, command.answer)
            else:
                await self._stop_task()
            if command.action == "finish":
                load_config_file(self._config_path)  # with an invalid file there would be neither daemon nor page
                self._is_finished = True
        except msgspec.DecodeError as error:
            return build_error_response(400, str(error))
        except SprayerError as error:
            return build_error_response(409, str(error))
        return await self._handle_state(request)

    async def _handle_cab_command(self, request: web.Request) -> web.Response:
        with suppress(ValueError):
            if parse_command(await request.read(), time.monotonic())[0].action == "disarm":
                await self._stop_task()
                return web.json_response({"state": "disarmed"})
        return build_error_response(409, IN_SETUP_MESSAGE)

    async def _handle_other_request(self, request: web.Request) -> web.Response:
        return web.json_response({"error": IN_SETUP_MESSAGE, "is_in_setup": True}, status=503)

    async def _handle_image(self, request: web.Request) -> web.Response:
        if not (self._task and self._task.image):
            return build_error_response(404, "there is no image yet")
        return web.Response(body=self._task.image.jpeg, content_type="image/jpeg")

    async def _handle_sheets(self, request: web.Request) -> web.Response:
        if not (path := self._find_sheets().get(request.match_info["name"])):
            return build_error_response(404, "the calibration has not written these sheets")
        headers = {"Content-Disposition": f'attachment; filename="{path.name}"'}
        return web.Response(body=path.read_bytes(), content_type="application/pdf", headers=headers)
