"""The main process's handle to one instance of the service process."""

import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from sprayerd.ipc.service_messages import PICKLE_PROTOCOL

START_TIMEOUT_S = 30
HEARTBEAT_TIMEOUT_S = 3  # a Disarm from the page waits for the restart
# Otherwise each of its threads keeps an arena the size of its largest frames, and numpy starts a thread for each core.
LOW_MEMORY_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}


class Wakeup:
    """An auto-resetting event that the core's thread may set: unlike `threading.Event`, `set` never blocks."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def wait(self, timeout_s: float) -> None:
        with suppress(Empty):
            self._tokens.get(timeout=timeout_s)


class Outbox(NamedTuple):
    drain: Callable[[], Iterable[object]]
    interval_s: float
    wakeup: Wakeup  # set it to send without waiting


class ServiceProcess:
    """Frames use a separate socket, so that no event waits behind one."""

    def __init__(
        self, initial_messages: list[object], item_outbox: Outbox, frame_outbox: Outbox, closing: threading.Event
    ) -> None:
        self._closing, self._is_closed, self._outboxes = closing, False, (item_outbox, frame_outbox)
        (self._item_socket, remote_item_socket), (self._frame_socket, remote_frame_socket) = (
            socket.socketpair(),
            socket.socketpair(),
        )
        with remote_item_socket, remote_frame_socket:
            descriptors = [remote_item_socket.fileno(), remote_frame_socket.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sprayerd.service", *map(str, descriptors)],
                cwd=Path(__file__).parents[2],
                env=os.environ | LOW_MEMORY_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        self.pid = self._process.pid
        self._sender_error: Exception | None = None
        self._senders = [
            threading.Thread(target=self._run_sender, args=arguments, name="service", daemon=True)
            for arguments in (
                (self._item_socket, initial_messages, item_outbox),
                (self._frame_socket, [], frame_outbox),
            )
        ]
        for sender in self._senders:
            sender.start()

    def receive_messages(self) -> Iterator[Any]:
        """Yield messages until the process ends or times out. Re-raise the exception of a failed sender thread."""
        with suppress(OSError, EOFError, pickle.UnpicklingError), self._item_socket.makefile("rb") as stream:
            self._set_read_timeout(START_TIMEOUT_S)
            while stream.peek(1):
                self._set_read_timeout(HEARTBEAT_TIMEOUT_S)
                yield pickle.load(stream)
        if self._sender_error:
            raise self._sender_error

    def close(self) -> None:
        self._is_closed = True
        for outbox in self._outboxes:
            outbox.wakeup.set()
        self._process.kill()
        for connection, sender in zip((self._item_socket, self._frame_socket), self._senders, strict=True):
            connection.shutdown(socket.SHUT_RDWR)
            sender.join()
        self._item_socket.close()
        self._frame_socket.close()
        # Uninterruptible disk I/O can delay the exit after SIGKILL.
        threading.Thread(target=self._process.wait, name="service", daemon=True).start()

    def _set_read_timeout(self, timeout_s: int) -> None:
        # `settimeout` would also apply to the sender thread.
        self._item_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", timeout_s, 0))

    def _run_sender(self, connection: socket.socket, initial_messages: Iterable[object], outbox: Outbox) -> None:
        try:
            self._send_messages(connection, initial_messages, outbox)
        except ConnectionError:
            pass  # the process has ended, which `receive_messages` detects
        except Exception as error:
            self._sender_error = error
            self._item_socket.shutdown(socket.SHUT_RD)  # ends `receive_messages`

    def _send_messages(self, connection: socket.socket, initial_messages: Iterable[object], outbox: Outbox) -> None:
        with connection.makefile("wb") as stream:
            batch, is_last_batch = initial_messages, False
            while not self._is_closed:
                for message in batch:
                    pickle.dump(message, stream, PICKLE_PROTOCOL)
                stream.flush()
                if is_last_batch:
                    connection.shutdown(socket.SHUT_WR)
                    return
                if not self._closing.is_set():
                    outbox.wakeup.wait(outbox.interval_s)
                is_last_batch, batch = self._closing.is_set(), outbox.drain()
