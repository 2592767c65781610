"""The page as the console of a task's process."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue

import cv2
import msgspec

from sprayerd.cab.setup.messages import ImageMessage, PromptMessage, TaskMessage, TextMessage
from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DamagedFrameError, Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

MAX_IMAGE_SIDE_PX = 960
PREVIEW_INTERVAL_S = 0.3


class PageConsole:
    """The end of standard input interrupts the task, which closes its valves: on a Disarm, or if the server dies."""

    def __init__(self) -> None:
        self.preview_camera: CameraConfig | None = None  # shown while a prompt waits
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps libraries' output out of the messages
        self._answers: SimpleQueue[str] = SimpleQueue()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._read_answers, daemon=True).start()

    def send_message(self, message: TaskMessage) -> None:
        self._output.write(msgspec.json.encode(message) + b"\n")
        self._output.flush()

    def print_message(self, text: str) -> None:
        self.send_message(TextMessage(text.strip()))

    def show_image(self, image: Image, captions: Sequence[tuple[str, str]] = ()) -> None:
        scale = min(1.0, MAX_IMAGE_SIDE_PX / max(image.shape[:2]))
        resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        self.send_message(ImageMessage(cv2.imencode(".jpg", resized)[1].tobytes(), list(captions)))

    def read_answer(self, question: str, choices: dict[str, str]) -> str:
        self.send_message(PromptMessage(question.strip(), choices))
        if self.preview_camera:
            with suppress(SprayerError):  # the step's own capture reports it
                self.preview_until_answered(self.preview_camera, self.show_image)
        return self.wait_for_answer()

    def wait_for_answer(self) -> str:
        return self._answers.get()

    def preview_until_answered(self, camera: CameraConfig, on_image: Callable[[Image], None]) -> None:
        """The camera is closed on return, so that a step can open it."""
        next_image_s = 0.0
        with closing(open_camera(camera)) as source:
            while self._answers.empty() and source.grab() is not None:
                if source.is_recorded:
                    time.sleep(1 / source.fps)
                if time.monotonic() >= next_image_s:
                    with suppress(DamagedFrameError):
                        on_image(source.decode())
                    next_image_s = time.monotonic() + PREVIEW_INTERVAL_S

    def _read_answers(self) -> None:
        # A buffered `sys.stdin` would hold its lock at interpreter shutdown.
        for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False):
            self._answers.put(json.loads(line))
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
