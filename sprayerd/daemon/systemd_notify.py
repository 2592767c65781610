"""Sends readiness and watchdog notifications to systemd."""

import os
import socket
from contextlib import suppress

KEEPALIVES_PER_TIMEOUT = 4


class SystemdNotifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._keepalive_interval_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 / KEEPALIVES_PER_TIMEOUT
        self._last_keepalive_s = 0.0

    def send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)

    def send_ready(self) -> None:
        self.send("READY=1")
        if self._keepalive_interval_s:
            self.send(f"WATCHDOG_USEC={os.environ['WATCHDOG_USEC']}")  # set-up disables the watchdog

    def send_stopping(self, *, will_restart: bool) -> None:
        """After STOPPING, systemd kills a process that stays alive to serve the set-up page."""
        self.send("WATCHDOG_USEC=0" if will_restart else "STOPPING=1")

    def send_keepalive(self, now_s: float) -> None:
        if self._keepalive_interval_s and now_s >= self._last_keepalive_s + self._keepalive_interval_s:
            self._last_keepalive_s = now_s
            self.send("WATCHDOG=1")
