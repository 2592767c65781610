"""The tap page on the sprayer's own cameras, while it is disarmed.

The service process stores the frames. Learning runs in a child process, so that it can never delay a Disarm and can be
killed when the sprayer is armed. Requests are forwarded to it through a Unix socket.
"""

import asyncio
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from PIL import Image

from sprayerd.cab.http_server import build_error_response
from sprayerd.files import get_state_directory, write_atomically
from sprayerd.ipc.service_messages import Frame

M_PER_PX = 0.0015  # of the stored images, whatever the camera
MAX_IMAGE_COUNT = 48
SPACING_M = 1.5  # of travel between one camera's images
FRAME_INTERVAL_S = 0.25
POLL_INTERVAL_S = 0.1
JPEG_QUALITY = 92
ARMED_MESSAGE = "disarm the sprayer to learn a crop"


class LearningHost:
    def __init__(self, frame_widths_m: Sequence[float], is_disarmed: Callable[[], bool]) -> None:
        self.speed_mps = 0.0
        self._frame_widths_m, self._is_disarmed = frame_widths_m, is_disarmed
        self._root_directory = get_state_directory().absolute() / "learning"
        self._capture_directory: Path | None = None  # not None while capturing
        self._image_count, self._travel_m, self._error = 0, 0.0, ""
        self._captured_at_m: dict[int, float] = {}
        self._pending_frames: dict[int, Frame] = {}
        self._worker: asyncio.Task[None] | None = None
        self._client: aiohttp.ClientSession | None = None

    @property
    def frame_interval_s(self) -> float:
        return FRAME_INTERVAL_S if self._capture_directory else math.inf

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/learn/{action:capture|analyse}", self._handle_stage),
            web.get("/api/learn/state", self._handle_state),
            web.get(r"/api/learn/{kind:image|overlay}/{position:[0-9]{1,4}}", self._forward_request),
            web.post("/api/learn/command", self._forward_request),
        ]

    def put_frame(self, frame: Frame) -> None:
        """Called on the thread that reads frames."""
        if self._capture_directory:
            self._pending_frames[frame.camera] = frame

    async def run(self) -> None:
        previous_s = time.monotonic()
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            now_s = time.monotonic()
            self._travel_m, previous_s = self._travel_m + self.speed_mps * (now_s - previous_s), now_s
            if not self._is_disarmed():
                self._stop_activity()
            while self._pending_frames:
                await self._capture_frame(self._pending_frames.popitem()[1])

    async def _capture_frame(self, frame: Frame) -> None:
        directory = self._capture_directory
        if not directory or self._travel_m - self._captured_at_m.get(frame.camera, -math.inf) < SPACING_M:
            return
        self._captured_at_m[frame.camera] = self._travel_m
        path = directory / "photos" / f"{self._image_count + 1:03}-camera-{frame.camera + 1}.jpg"
        try:
            await asyncio.to_thread(_write_frame, frame, self._frame_widths_m[frame.camera], path)
        except OSError as error:
            self._capture_directory, self._error = None, f"cannot store an image in {directory}: {error.strerror}"
            return
        if directory == self._capture_directory:
            self._image_count += 1
            if self._image_count >= MAX_IMAGE_COUNT:
                self._start_worker(directory)

    def _find_latest_directory(self) -> Path | None:
        return max(
            (path.parents[1] for path in self._root_directory.glob("[0-9][0-9][0-9][0-9]/photos/001-*.jpg")),
            default=None,
        )

    def _stop_activity(self) -> None:
        if self._worker:
            self._worker.cancel()
        self._worker = self._client = self._capture_directory = None

    def _start_worker(self, directory: Path) -> None:
        self._stop_activity()
        self._worker = asyncio.create_task(self._run_worker(directory))

    async def _run_worker(self, directory: Path) -> None:
        try:
            with tempfile.TemporaryDirectory() as socket_directory:  # mode 0o700
                socket_path = f"{socket_directory}/socket"
                arguments = "-m", "sprayerd.cab.learning_process", directory, socket_path, str(M_PER_PX)
                process = await asyncio.create_subprocess_exec(
                    sys.executable, *arguments, stdin=asyncio.subprocess.PIPE
                )
                try:
                    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket_path)) as self._client:
                        self._error = f"learning stopped with status {await process.wait()}; see the daemon's log"
                finally:
                    with suppress(ProcessLookupError):
                        process.kill()
        except OSError as error:
            self._error = f"cannot start learning: {error}"
        self._worker = self._client = None

    async def _handle_stage(self, request: web.Request) -> web.Response:
        latest_directory = await asyncio.to_thread(self._find_latest_directory)
        if not self._is_disarmed():
            return build_error_response(409, ARMED_MESSAGE)
        self._error = ""
        if request.match_info["action"] == "capture":
            self._stop_activity()
            self._image_count, self._captured_at_m = 0, {}
            # Numbered, since a sprayer's clock may be unset.
            previous_number = int(latest_directory.name) if latest_directory else 0
            self._capture_directory = self._root_directory / f"{previous_number + 1:04}"
        elif latest_directory is None or self._capture_directory not in (None, latest_directory):
            return build_error_response(409, "no image has been captured yet")
        elif self._worker is None:
            self._start_worker(latest_directory)
        return await self._handle_state(request)

    async def _handle_state(self, request: web.Request) -> web.Response:
        state: dict[str, Any] = {"progress": "", "error": self._error}
        if self._worker:
            response = await self._send_request("GET", "/api/learn/state", b"")
            state = json.loads(response.text or "") if response.status == 200 else state | {"progress": "Starting"}
        has_images = await asyncio.to_thread(self._find_latest_directory) is not None
        captured_count = self._image_count if self._capture_directory else None
        sprayer = {"is_disarmed": self._is_disarmed(), "captured_count": captured_count, "has_images": has_images}
        return web.json_response(state | {"sprayer": sprayer})

    async def _forward_request(self, request: web.Request) -> web.Response:
        return await self._send_request(request.method, request.path, await request.read())

    async def _send_request(self, method: str, path: str, body: bytes) -> web.Response:
        if not self._is_disarmed():
            return build_error_response(409, ARMED_MESSAGE)
        if self._client:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._client.request(method, f"http://localhost{path}", data=body) as response:
                    content = await response.read()
                    return web.Response(body=content, status=response.status, content_type=response.content_type)
        return build_error_response(503, "learning has not started")


def _write_frame(frame: Frame, width_m: float, path: Path) -> None:
    height_px, width_px = frame.image.shape[:2]
    image = Image.frombytes("RGB", (width_px, height_px), frame.image.tobytes(), "raw", "BGR")
    scale_factor = width_m / width_px / M_PER_PX
    resized = image.resize((round(width_px * scale_factor), round(height_px * scale_factor)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        resized.save(temporary_path, "JPEG", quality=JPEG_QUALITY)
