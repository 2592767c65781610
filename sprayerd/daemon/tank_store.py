"""Persists the tank level."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from sprayerd.files import write_atomically

VERSION = 1


class TankLevel(msgspec.Struct, frozen=True):
    version: int
    left_l: float | None  # None if the level is unknown
    # The job's litres at that level, by which a later checkpoint of the same job corrects it.
    job_id: str = ""
    job_litres: float = 0.0
    devices: tuple[str, ...] = ()  # the names of the device locks held while it was counted


def delete_stale_levels(current_path: Path, devices: Collection[str]) -> None:
    """Delete other configurations' levels for the same `devices`: they will not include this run's litres."""
    for path in current_path.parent.glob("tank-*.json"):
        with suppress(OSError, msgspec.DecodeError):
            if path != current_path and set(msgspec.json.decode(path.read_bytes(), type=TankLevel).devices) & {
                *devices
            }:
                path.unlink()


def load_tank_level(path: Path) -> TankLevel | None:
    """Return None if the file is missing or corrupt, or cannot be rewritten and so may be stale."""
    with suppress(OSError, msgspec.DecodeError):
        level = msgspec.json.decode(path.read_bytes(), type=TankLevel)
        if level.version == VERSION and level.left_l is not None and level.left_l >= 0:
            save_tank_level(path, level)
            return level
    return None


def save_tank_level(path: Path, level: TankLevel) -> None:
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(level))
    except OSError:
        with suppress(OSError):
            path.unlink()  # on a full disk this still works, and an unknown level is safer than a stale one
        raise
