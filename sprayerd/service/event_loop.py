"""Dispatches the daemon's messages to the recorder and the cab service, and sends heartbeats back."""

import asyncio
import math
import os
import pickle
import select
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from sprayerd.cab.cab_service import CabService
from sprayerd.core.events import GroundCovered
from sprayerd.ipc import device_locks
from sprayerd.ipc.service_messages import (
    BoomJob,
    CommandResponse,
    Heartbeat,
    Lease,
    RelayedCommand,
    ServiceInit,
    SyncMarker,
)
from sprayerd.service.recorder_thread import RecorderThread

HEARTBEAT_INTERVAL_S = 0.1
FLUSH_TIMEOUT_S = 8.0  # systemd waits for this process before it starts the next daemon
# This process ignores SIGTERM, and only a running daemon can kill it if it hangs. SIGALRM terminates it otherwise.
WATCHDOG_TIMEOUT_S = 10


def _read_messages(connection: socket.socket) -> Iterator[Any]:
    """Yield messages until end of file or a truncated message."""
    with suppress(OSError, EOFError, pickle.UnpicklingError), connection.makefile("rb") as stream:
        while True:
            yield pickle.load(stream)


def _send_message(connection: socket.socket, message: object) -> None:
    # Periodic messages must not fill the socket of a stalled daemon: a blocked event loop cannot forward a Disarm.
    # Linux reports the socket as writable while three quarters of its buffer are free.
    if isinstance(message, Heartbeat | Lease | GroundCovered) and not select.select([], [connection], [], 0)[1]:
        return
    with suppress(OSError):
        connection.sendall(pickle.dumps(message))


async def run_service(item_socket: socket.socket, frame_socket: socket.socket) -> None:
    daemon_pid, messages = device_locks.get_peer_credentials(item_socket).pid, _read_messages(item_socket)
    service_init: ServiceInit | None = next(messages, None)
    if service_init is None:
        return
    recorder_thread = _start_recorder(service_init)
    cab_service = CabService(service_init, partial(_send_message, item_socket))
    daemon_exited, flushed = threading.Event(), threading.Event()

    def read_items() -> None:
        nonlocal recorder_thread
        for item in messages:
            if isinstance(item, ServiceInit):
                previous_thread, recorder_thread = recorder_thread, _start_recorder(item)
                if previous_thread:
                    closer = threading.Thread(target=previous_thread.close, args=[FLUSH_TIMEOUT_S], daemon=True)
                    closer.start()
                    cab_service.closing_recorders.append(closer)
            elif recorder_thread and not isinstance(item, CommandResponse | RelayedCommand | SyncMarker):
                recorder_thread.put_item(item)
            cab_service.put_item(item)
        daemon_exited.set()
        if recorder_thread:
            recorder_thread.close(FLUSH_TIMEOUT_S)
        for closer in cab_service.closing_recorders:
            closer.join()
        flushed.set()

    def read_frames() -> None:
        for frame in _read_messages(frame_socket):
            if recorder_thread:
                recorder_thread.put_frame(frame)
            cab_service.image_renderer.put_frame(frame)
            cab_service.learning_host.put_frame(frame)

    for reader in (read_items, read_frames):
        threading.Thread(target=reader, daemon=True).start()
    cab_task = asyncio.create_task(cab_service.run())
    signal.alarm(WATCHDOG_TIMEOUT_S)
    while not flushed.is_set():
        if daemon_exited.is_set():
            cab_task.cancel()  # release the port for the next daemon, however long the flush takes
        elif cab_task.done():
            cab_task.result()
        if os.getppid() == daemon_pid:
            signal.alarm(WATCHDOG_TIMEOUT_S)
        _send_message(item_socket, _build_heartbeat(cab_service, recorder_thread))
        await asyncio.sleep(HEARTBEAT_INTERVAL_S / 10 if daemon_exited.is_set() else HEARTBEAT_INTERVAL_S)
    cab_task.cancel()
    await cab_service.flush()
    _send_message(item_socket, None)


def _start_recorder(service_init: ServiceInit) -> RecorderThread | None:
    return RecorderThread(service_init.open_recorder, service_init.run) if service_init.open_recorder else None


def _build_heartbeat(cab_service: CabService, recorder_thread: RecorderThread | None) -> Heartbeat:
    notices, frame_interval_s, recorded_s = cab_service.notices, cab_service.image_renderer.frame_interval_s, -math.inf
    frame_interval_s = min(frame_interval_s, cab_service.learning_host.frame_interval_s)
    if recorder_thread:
        notices, recorded_s = notices | recorder_thread.notices, recorder_thread.recorded_s
        frame_interval_s = min(frame_interval_s, recorder_thread.frame_interval_s)
        recorder_thread.section_outages = cab_service.section_outages
        if cab_service.job_id and not (recorder_thread.job and recorder_thread.job.job_id == cab_service.job_id):
            recorder_thread.job = BoomJob(asyncio.get_running_loop().time(), cab_service.job_id)
    return Heartbeat(
        notices, frame_interval_s, recorded_s, cab_service.url, cab_service.token, cab_service.delivered_disarm_s
    )
