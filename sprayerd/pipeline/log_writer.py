"""Non-blocking logging: lines are queued for a writer thread, and dropped while the queue is full."""

import logging
import os
import queue
import socket
import threading
import time
import warnings
from contextlib import suppress
from typing import NoReturn, TextIO

import structlog
from structlog.typing import EventDict, WrappedLogger

MAX_QUEUED_LINES = 256
FLUSH_TIMEOUT_S = 0.3
JOURNAL_SOCKET = "/run/systemd/journal/socket"
SYSLOG_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}


class _StructlogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(self.format(record).removeprefix("warning: "))


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    structlog.get_logger().warning(f"{category.__name__}: {message}", source=f"{filename}:{lineno}")


class LogWriter:
    """Creating one routes structlog, `logging` and `warnings` through it. Under systemd each key is a journal field."""

    def __init__(self, level: int = logging.INFO) -> None:
        self.is_dropping_lines = False
        self._queue: queue.Queue[EventDict] = queue.Queue(MAX_QUEUED_LINES)
        self._journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if _is_stderr_journal() else None
        self._renderer = structlog.dev.ConsoleRenderer(colors=os.isatty(2), pad_event_to=24, sort_keys=False)
        structlog.configure(
            [
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("%H:%M:%S", utc=False),
                self._enqueue_line,
            ],
            wrapper_class=structlog.make_filtering_bound_logger(level),
        )
        # By default these write to stderr on the calling thread, which a full pipe would block indefinitely.
        self._previous_handler, logging.lastResort = logging.lastResort, _StructlogHandler(logging.WARNING)
        self._previous_showwarning, warnings.showwarning = warnings.showwarning, _log_warning
        threading.Thread(target=self._run_writer, name="log", daemon=True).start()

    def close(self) -> None:
        logging.lastResort, warnings.showwarning = self._previous_handler, self._previous_showwarning
        deadline_s = time.monotonic() + FLUSH_TIMEOUT_S
        while self._queue.unfinished_tasks and time.monotonic() < deadline_s:
            time.sleep(0.002)

    def _enqueue_line(self, logger: WrappedLogger, method: str, line: EventDict) -> NoReturn:
        try:
            self._queue.put_nowait(line)
        except queue.Full:
            self.is_dropping_lines = True
        raise structlog.DropEvent

    def _run_writer(self) -> NoReturn:
        while True:
            line = self._queue.get()
            try:
                if self._journal:
                    self._journal.sendto(encode_journal_fields(line), JOURNAL_SOCKET)
                else:
                    # Not sys.stderr: a thread blocked while holding its lock would hang the exit.
                    os.write(2, (self._renderer(None, "", line) + "\n").encode(errors="replace"))
                self.is_dropping_lines = False
            except Exception:  # also a value that cannot be rendered, which must not terminate this thread
                self.is_dropping_lines = True
            self._queue.task_done()


def encode_journal_fields(line: EventDict) -> bytes:
    extras = {key: value for key, value in line.items() if key not in ("event", "level", "timestamp")}
    fields = {
        "MESSAGE": " ".join([line["event"], *(f"{key}={value}" for key, value in extras.items())]),
        "PRIORITY": SYSLOG_PRIORITIES.get(line["level"], 6),
        "SYSLOG_IDENTIFIER": "sprayerd",
        **{f"SPRAYERD_{key.upper()}": value for key, value in {"event": line["event"], **extras}.items()},
    }
    # A line break in a value would start a new field.
    return "".join(f"{key}={' '.join(str(value).splitlines())}\n" for key, value in fields.items()).encode(
        errors="replace"
    )


def _is_stderr_journal() -> bool:
    with suppress(OSError):
        stderr_stat = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}"
    return False
