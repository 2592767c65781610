"""Authentication and authorization for the cab page."""

import hmac
import ipaddress
import pwd
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from pyroute2.netlink.diag import SS_ESTABLISHED, DiagSocket

from sprayerd.errors import SprayerError
from sprayerd.files import create_private_file, lock_directory, write_atomically
from sprayerd.ipc.device_locks import PeerCredentials, is_authorized

TOKEN_BYTES = 18
MIN_TOKEN_LENGTH, MAX_TOKEN_LENGTH = 16, 256
Endpoint = tuple[str, int]


def load_token(path: Path) -> str:
    """Read the token at `path`, creating it if missing. It is persisted so that links stay valid after a restart."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_directory(path.parent):  # daemons that share the file must not replace each other's token
            if not path.exists():
                with write_atomically(path) as temporary_path, create_private_file(temporary_path) as file:
                    file.write(f"{secrets.token_urlsafe(TOKEN_BYTES)}\n".encode())
    token = path.read_text("utf-8-sig", "replace").strip()
    if not (MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise SprayerError(f"{path} must hold one line of {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} ASCII characters")
    return token


def has_token(authorization: str, token: str) -> bool:
    return hmac.compare_digest(authorization.encode(errors="replace"), f"Bearer {token}".encode())


def is_operator(client: Endpoint, server: Endpoint) -> bool:
    """Whether the loopback client's user is authorized for the control socket. Blocking."""
    uid = _find_client_uid(client, server)
    if uid is None:
        return False
    gid = -1
    with suppress(KeyError):
        gid = pwd.getpwuid(uid).pw_gid
    return is_authorized(PeerCredentials(0, uid, gid))


def _find_client_uid(client: Endpoint, server: Endpoint) -> int | None:
    """Query sock_diag. psutil reports only a PID, and none for another user's socket unless the caller is root."""
    expected = [_normalize_endpoint(*client), _normalize_endpoint(*server)]
    with DiagSocket() as diagnostics:
        for family in (socket.AF_INET, socket.AF_INET6):  # an IPv6 socket can also connect to an IPv4 server
            for entry in diagnostics.get_sock_stats(family=family, states=1 << SS_ESTABLISHED, sport=client[1]):
                source = _normalize_endpoint(entry["idiag_src"], entry["idiag_sport"])
                destination = _normalize_endpoint(entry["idiag_dst"], entry["idiag_dport"])
                # A socket that its process has closed has inode 0, and may be reported with UID 0.
                if [source, destination] == expected and entry["idiag_inode"]:
                    return int(entry["idiag_uid"])
    return None


def _normalize_endpoint(host: str, port: int) -> tuple[ipaddress.IPv6Address, int]:
    return ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}"), port
