"""Safe file output, and the directory for persistent state."""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def get_state_directory() -> Path:
    """Return systemd's StateDirectory, or else the user's XDG state directory."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("STATE_DIRECTORY") or home / "sprayerd")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` atomically on success, even across a power failure."""
    path = path.resolve()  # a symbolic link keeps pointing at the file
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        with _open_descriptor(temporary_path, os.O_NOFOLLOW) as descriptor:
            if path.exists():
                os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
            os.fsync(descriptor)
        temporary_path.replace(path)
        sync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text.startswith(("\t", "\r")) else text


def create_private_file(path: Path) -> BinaryIO:
    """Open a new file that has mode 0o600 from its creation."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def sync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to the disk."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive advisory lock on `directory`."""
    with _open_descriptor(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _open_descriptor(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
