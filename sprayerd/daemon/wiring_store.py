"""Stores the wiring that a daemon runs with, so that `valves off` does not depend on the configuration file."""

import hashlib
import json
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import PydanticCustomError, to_jsonable_python

from sprayerd.config.root import MAX_DRIVERS, VALVE_DRIVERS, ValvesTable
from sprayerd.files import get_state_directory, write_atomically
from sprayerd.plugins import format_exception_line

# The unit's RuntimeDirectory and StateDirectory.
SERVICE_DIRECTORIES = (Path("/run/sprayerd"), Path("/var/lib/sprayerd"))
MAX_RECORD_BYTES = 1024 * 1024


class WiringRecord(BaseModel):
    version: Literal[1] = 1
    claims: list[str] = Field(min_length=1)  # device lock names; the last is the configuration's path
    drivers: list[ValvesTable] = Field(max_length=MAX_DRIVERS)
    valves_closed: bool = False  # the daemon closed every valve as it stopped


class StoredWiring(NamedTuple):
    record: WiringRecord
    owner_uid: int
    load_errors: list[str]  # one for each driver that is omitted from `record`, such as an uninstalled plug-in


def save_wiring(record: WiringRecord) -> None:
    """Write to the state directory, or else to the fallback directory. Raises OSError if both fail."""
    name = f"wiring-{hashlib.sha256(os.fsencode(record.claims[-1])).hexdigest()[:12]}.json"
    fallback_path = _get_fallback_directory() / name
    try:
        _write_record(record, get_state_directory() / name)
    except OSError:
        _write_record(record, fallback_path)
    else:
        with suppress(OSError):
            fallback_path.unlink()


def load_wirings(config_names: list[str]) -> list[StoredWiring]:
    """Return each account's newest record for the configuration file that has any of the paths `config_names`."""
    records: dict[int, StoredWiring] = {}
    for directory, expected_uid in _list_directories():
        for path in directory.glob("wiring-*.json"):
            # An invalid record must not prevent loading the others.
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                record, owner_uid, _ = wiring = _read_record(path)
                if expected_uid in (None, owner_uid) and not set(config_names).isdisjoint(record.claims):
                    records.setdefault(owner_uid, wiring)
    return list(records.values())


def _get_temporary_directory(uid: int) -> Path:
    return Path(os.environ.get("TMPDIR") or "/tmp") / f"sprayerd-{uid}"


def _get_fallback_directory() -> Path:
    return Path(os.environ.get("RUNTIME_DIRECTORY") or _get_temporary_directory(os.geteuid()))


def _list_directories() -> Iterator[tuple[Path, int | None]]:
    """Yield each directory, fallbacks first, with the owner that its records must have if others could create it."""
    yield _get_fallback_directory(), os.geteuid()
    yield from ((directory, None) for directory in (SERVICE_DIRECTORIES[0], get_state_directory()))
    yield SERVICE_DIRECTORIES[1], None
    with suppress(KeyError, ValueError):  # `sudo sprayerd valves off`, after the same user's `sprayerd run`
        user = pwd.getpwuid(int(os.environ["SUDO_UID"]))
        yield _get_temporary_directory(user.pw_uid), user.pw_uid
        yield Path(user.pw_dir) / ".local/state/sprayerd", user.pw_uid


def _write_record(record: WiringRecord, path: Path) -> None:
    path.parent.mkdir(0o755, parents=True, exist_ok=True)
    if path.parent.stat().st_uid != os.geteuid():  # its owner could redirect the write with a symbolic link
        raise PermissionError(f"{path.parent} belongs to another user")
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o640)
        temporary_path.write_text(json.dumps(record.model_dump(), default=to_jsonable_python))


def _read_record(path: Path) -> StoredWiring:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        file_stat = os.fstat(file.fileno())
        if not stat.S_ISREG(file_stat.st_mode) or file_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise ValueError(f"{path} is not a regular file that only its owner can write")
        values = json.loads(file.read(MAX_RECORD_BYTES))
    drivers, load_errors = [], []
    for table in values["drivers"][:MAX_DRIVERS]:
        name = table["driver"]
        try:
            drivers.append(VALVE_DRIVERS.parse_table(table))
        except Exception as error:  # one driver must not prevent closing the others
            cause = error.message() if isinstance(error, PydanticCustomError) else format_exception_line(error)
            load_errors.append(f'cannot load the stored "{name}" valve driver ({cause})')
    return StoredWiring(WiringRecord.model_validate(values | {"drivers": drivers}), file_stat.st_uid, load_errors)
