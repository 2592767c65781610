"""The local control socket: one line of JSON in, one line out."""

import json
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sprayerd.core.events import OperatorCommand
from sprayerd.core.scheduling.plan import TICK_S
from sprayerd.core.status import DaemonStatus
from sprayerd.errors import SprayerError
from sprayerd.ipc import device_locks

MAX_REQUEST_BYTES = 16384
MAX_IDLE_CONNECTIONS = 64
MAX_PENDING_RESPONSES = 16
STOP_POLL_S = 0.1
# After a longer gap between reads, a request with no `at_s` is timestamped with the start of the gap.
MAX_READ_GAP_S = 0.25
_COMMAND = TypeAdapter(OperatorCommand)


@dataclass
class _PartialRequest:
    default_issued_s: float
    data: bytes = b""


class ControlServer:
    """Run `read_requests` and `write_responses` on one thread each. Reading never waits for a client."""

    def __init__(
        self,
        listeners: list[socket.socket],
        submit_command: Callable[[OperatorCommand | None], Future[DaemonStatus]],
        get_cab_link: Callable[[], dict[str, str | None]],
        stop: threading.Event,
    ) -> None:
        """`submit_command` resolves to the status after the command; None only requests the status."""
        self.drained_s = -math.inf  # every request sent before this time has been submitted
        self._listeners, self._stop = listeners, stop
        self._submit_command, self._get_cab_link = submit_command, get_cab_link
        self._requests: dict[socket.socket, _PartialRequest] = {}
        self._responses: Queue[tuple[socket.socket, Future[Any]]] = Queue(MAX_PENDING_RESPONSES)
        self._selector = selectors.PollSelector()
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)

    def read_requests(self) -> None:
        while not self._stop.is_set():
            self._selector.select(TICK_S)
            now_s = time.monotonic()
            ready_sockets = {key.fileobj for key, _ in self._selector.select(0)}
            for connection in [connection for connection in self._requests if connection in ready_sockets]:
                self._read_request(connection)
            for listener in self._listeners:
                if listener in ready_sockets:
                    self._accept_connections(listener)
            self.drained_s = now_s
        for connection in self._requests:
            connection.close()

    def write_responses(self) -> None:
        while not (self._stop.is_set() and self._responses.empty()):
            with suppress(Empty):
                connection, response = self._responses.get(timeout=STOP_POLL_S)
                with suppress(OSError), connection:
                    connection.sendall(json.dumps(self._wait_for_result(response)).encode() + b"\n")

    def _accept_connections(self, listener: socket.socket) -> None:
        # Bounded by the backlog's capacity, so that a stream of new clients cannot stop `drained_s` from advancing.
        for _ in range(socket.SOMAXCONN + 1):
            try:
                connection, _address = listener.accept()
            except BlockingIOError:
                return
            connection.setblocking(False)
            now_s = time.monotonic()
            was_stalled = now_s - self.drained_s > MAX_READ_GAP_S and math.isfinite(self.drained_s)
            self._requests[connection] = _PartialRequest(self.drained_s if was_stalled else now_s)
            self._selector.register(connection, selectors.EVENT_READ)
            self._read_request(connection)
            if len(self._requests) > MAX_IDLE_CONNECTIONS:
                oldest_connection = next(iter(self._requests))
                self._unregister_connection(oldest_connection)
                oldest_connection.close()

    def _unregister_connection(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._requests[connection]

    def _read_request(self, connection: socket.socket) -> None:
        request = self._requests[connection]
        try:
            chunk = connection.recv(MAX_REQUEST_BYTES - len(request.data))
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        request.data += chunk
        if chunk and b"\n" not in chunk and len(request.data) < MAX_REQUEST_BYTES:
            return
        self._unregister_connection(connection)
        response = self._dispatch_request(device_locks.get_peer_credentials(connection), request)
        while not self._stop.is_set():
            with suppress(Full):
                self._responses.put((connection, response), timeout=STOP_POLL_S)
                return
        connection.close()

    def _dispatch_request(self, peer: device_locks.PeerCredentials, request: _PartialRequest) -> Future[Any]:
        response: Future[Any] = Future()
        try:
            if not device_locks.is_authorized(peer):
                raise SprayerError("this user may not control the sprayer: use sudo, or join the daemon's group")
            match fields := json.loads(request.data.partition(b"\n")[0]):
                case {"action": "status"}:
                    return self._submit_command(None)
                case {"action": "disarm"}:  # no other field may invalidate it
                    return self._submit_command(OperatorCommand(request.default_issued_s, "disarm"))
                case {"action": "cab"}:
                    response.set_result(self._get_cab_link())
                case _:
                    return self._submit_command(_COMMAND.validate_python({"at_s": request.default_issued_s, **fields}))
        except SprayerError as error:
            response.set_exception(error)
        except ValidationError, ValueError, TypeError, RecursionError:
            response.set_exception(SprayerError("invalid request: unknown action or malformed fields"))
        return response

    def _wait_for_result(self, response: Future[Any]) -> object:
        while not (response.done() or self._stop.is_set()):
            wait([response], STOP_POLL_S)
        if not response.done():
            return {"error": "the daemon is stopping"}
        if error := response.exception():
            return {"error": str(error)}
        return result.to_dict() if isinstance(result := response.result(), DaemonStatus) else result
