"""Reads a TCP server or a UDP port. Each reader yields b"" after a poll interval without data."""

import socket
from collections.abc import Iterator
from contextlib import suppress

from sprayerd.config.speed import Address
from sprayerd.errors import SprayerError
from sprayerd.speed.source import POLL_INTERVAL_S

CHUNK_BYTES = 4096
CONNECT_TIMEOUT_S = 0.4
# A server that loses power sends no FIN, so an idle connection is reopened.
IDLE_TIMEOUT_S = 6.0


def read_tcp(address: Address, handshake: bytes = b"") -> Iterator[bytes]:
    try:
        with socket.create_connection(address, CONNECT_TIMEOUT_S) as connection:
            connection.settimeout(POLL_INTERVAL_S)
            connection.sendall(handshake)
            idle_s = 0.0
            while idle_s < IDLE_TIMEOUT_S:
                try:
                    chunk, idle_s = connection.recv(CHUNK_BYTES), 0.0
                    if not chunk:
                        raise SprayerError(f"{address} closed the connection")
                except TimeoutError:
                    chunk, idle_s = b"", idle_s + POLL_INTERVAL_S
                yield chunk
    except (OSError, UnicodeError) as error:
        raise SprayerError(f"cannot read {address}: {error}") from error
    raise SprayerError(f"{address} sent no data for {IDLE_TIMEOUT_S:g} s")


def read_udp(address: Address) -> Iterator[bytes]:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, socket.SOCK_DGRAM) as listener:
            listener.settimeout(POLL_INTERVAL_S)
            listener.bind(address)
            while True:
                datagram = b""
                with suppress(TimeoutError):
                    datagram = listener.recv(CHUNK_BYTES)
                yield datagram
    except (OSError, UnicodeError) as error:
        raise SprayerError(f"cannot listen on {address}: {error}") from error
