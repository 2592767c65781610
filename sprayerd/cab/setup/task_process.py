"""The set-up server's handle to the process of one task."""

import asyncio
import json
import os
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sprayerd.cab.setup.messages import FailureMessage, ImageMessage, PromptMessage, TaskMessage, TextMessage
from sprayerd.errors import SprayerError

MAX_LINE_BYTES = 8 * 2**20
MAX_SHOWN_MESSAGES = 20
STOP_TIMEOUT_S = 1.0  # then it is killed, and its valve lease expires


class TaskProcess:
    def __init__(self, title: str, process: asyncio.subprocess.Process) -> None:
        self.title, self._process = title, process
        self.image: ImageMessage | None = None
        self._texts: deque[str] = deque(maxlen=MAX_SHOWN_MESSAGES)
        self._prompt: PromptMessage | None = None
        self._prompt_id = self._image_id = 0.0  # timestamps, so that they are unique across tasks
        self._error_message = ""
        self._is_stopping = False
        self._reader = asyncio.create_task(self._read_messages())

    @classmethod
    async def start(cls, config_path: Path, name: str, title: str) -> TaskProcess:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sprayerd.cab.setup.tasks", config_path, name),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"NOTIFY_SOCKET": ""},
            limit=MAX_LINE_BYTES,
        )
        return cls(title, process)

    @property
    def is_running(self) -> bool:
        return not self._reader.done()

    def get_state(self) -> dict[str, Any]:
        prompt = self._prompt if self.is_running else None
        return {
            "title": self.title,
            "is_running": self.is_running,
            "messages": list(self._texts),
            "error": self._error_message,
            # A list, since JavaScript sorts an object's numeric keys.
            "prompt": prompt and {"id": self._prompt_id, "text": prompt.text, "choices": list(prompt.choices.items())},
            "image": self.image and {"id": self._image_id, "captions": self.image.captions},
        }

    def send_answer(self, prompt_id: float, answer: str) -> None:
        """An answer may open a valve, so one that is delayed or repeated must not reach a later prompt."""
        if not self._prompt or prompt_id != self._prompt_id or self._is_stopping:
            raise SprayerError("that question is no longer open")
        if self._prompt.choices and answer not in self._prompt.choices.values():
            raise SprayerError(f"the answer must be one of the prompt's choices, got {answer!r:.40}")
        assert self._process.stdin
        self._prompt = None
        self._texts.clear()
        self._process.stdin.write(json.dumps(answer).encode() + b"\n")

    async def stop(self) -> None:
        """Return once the process has exited."""
        if not self.is_running:
            return
        assert self._process.stdin
        self._is_stopping, self._error_message = True, "stopped, with the valves closed"
        self._process.stdin.close()
        await asyncio.wait([self._reader], timeout=STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.wait([self._reader])

    async def _read_messages(self) -> None:
        assert self._process.stdout
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            match message := msgspec.json.decode(line, type=TaskMessage):
                case TextMessage():
                    self._texts.append(message.text)
                case PromptMessage():
                    self._prompt, self._prompt_id = message, time.monotonic()
                case ImageMessage():
                    self.image, self._image_id = message, time.monotonic()
                case FailureMessage():
                    self._error_message = message.text
        if (exit_status := await self._process.wait()) and not self._error_message:
            self._error_message = f"the task ended with status {exit_status}; see the daemon's log"
