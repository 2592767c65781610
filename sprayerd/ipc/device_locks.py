"""Exclusive locks on devices.

A lock is a listening socket in Linux's abstract namespace. It needs no disk, is released when its process exits, and
gives a client that process's credentials, even if the process is hung.
"""

import grp
import hashlib
import os
import pwd
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from sprayerd.errors import SprayerError

VALVE_PROCESS_PREFIX = "valve process of "
DISARM_SOCKET_PREFIX = "disarm of "
_CREDENTIALS = struct.Struct("iII")


class DaemonUnresponsiveError(SprayerError):
    """The lock's holder no longer accepts connections."""


class PeerCredentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def _get_socket_address(name: str) -> str:
    return "\0sprayerd/" + hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()


def acquire_device_locks(names: list[str]) -> list[socket.socket]:
    locks: list[socket.socket] = []
    for name in names:
        locks.append(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        try:
            locks[-1].bind(_get_socket_address(name))
        except OSError as error:
            for lock in locks:
                lock.close()
            raise SprayerError(f"another sprayerd is already using {name}; stop it first") from error
        locks[-1].listen(socket.SOMAXCONN)
    return locks


def connect_to_holder(names: list[str], timeout_s: float) -> socket.socket | None:
    """Connect to the holder of any lock in `names`; return None if none is held."""
    for name in names:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        connection.settimeout(timeout_s)
        try:
            connection.connect(_get_socket_address(name))
        except ConnectionRefusedError:
            connection.close()
        except (BlockingIOError, TimeoutError) as error:
            connection.close()
            raise DaemonUnresponsiveError(
                "the daemon does not answer; `sprayerd valves off` closes the valves"
            ) from error
        else:
            return connection
    return None


def is_authorized(peer: PeerCredentials) -> bool:
    """Allow root, the daemon's user, and the members of its group if that is the user's private group."""
    if peer.uid in (0, os.getuid()):
        return True
    with suppress(KeyError):
        has_private_group = pwd.getpwuid(os.getuid()).pw_name == grp.getgrgid(os.getgid()).gr_name
        return has_private_group and os.getgid() in os.getgrouplist(pwd.getpwuid(peer.uid).pw_name, peer.gid)
    return False


def get_peer_credentials(connection: socket.socket) -> PeerCredentials:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return PeerCredentials(*_CREDENTIALS.unpack(packed))
