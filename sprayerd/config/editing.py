"""Edits values in the configuration file, preserving its comments and layout."""

import codecs
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from sprayerd.config.file import read_document, validate_config
from sprayerd.config.rig import build_rig
from sprayerd.errors import SprayerError
from sprayerd.files import create_private_file, lock_directory, write_atomically

Key = tuple[str, int, str]  # table name, zero-based index among the tables of that name, key
Changes = Mapping[Key, Any]


def render_changes(path: Path, changes: Changes) -> str:
    """Return the file's text with `changes` applied. Raises SprayerError if the result is invalid."""
    document = read_document(path)
    for (name, index, key), value in changes.items():
        tables: Any = document[name]
        _set_value(tables[index] if isinstance(tables, list) else tables, key, value)
    text = document.as_string()
    try:
        build_rig(validate_config(tomlkit.parse(text).unwrap(), path))
    except SprayerError as error:
        raise SprayerError(f"the new values were not saved, as they are invalid: {error}") from error
    return text


def check_write_permission(path: Path) -> None:
    if not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
        raise SprayerError(f"this user may not change {path}: use sudo, or join the file's group")


def update_config_file(path: Path, changes: Changes) -> Path:
    """Apply `changes` atomically. Return the path of the backup, which no later update overwrites."""
    target_path = path.resolve()
    with lock_directory(target_path.parent):
        text, old_content, original_stat = render_changes(path, changes), target_path.read_bytes(), target_path.stat()
        check_write_permission(target_path)
        text = text.replace("\n", "\r\n") if b"\r\n" in old_content else text
        new_content = text.encode(
            "utf-8-sig" if old_content.startswith(codecs.BOM_UTF8) else "utf-8", "surrogateescape"
        )
        candidate_paths = (target_path.with_name(f"{target_path.name}.{number}.bak") for number in count(1))
        backup_path = next(candidate for candidate in candidate_paths if not os.path.lexists(candidate))
        _write_file(backup_path, old_content, original_stat)
        _write_file(target_path, new_content, original_stat)
    return backup_path


def _set_value(table: Any, key: str | int, value: Any) -> None:
    """Recurse into existing tables and lists, to preserve their comments."""
    old_value = table[key] if isinstance(key, int) else table.get(key)
    if isinstance(old_value, dict) and isinstance(value, dict):
        for inner_key, item in value.items():
            _set_value(old_value, inner_key, item)
    elif isinstance(old_value, list) and isinstance(value, list) and len(old_value) == len(value):
        for index, item in enumerate(value):
            _set_value(old_value, index, item)
    elif old_value is None:
        _add_key(table, str(key), value)
    elif old_value != value:
        table[key] = value


def _add_key(table: Any, key: str, value: Any) -> None:
    if isinstance(value, dict):
        value, entries = tomlkit.inline_table(), value
        value.update(entries)
    # tomlkit parses the comment above the next table as trailing items of this table.
    body = table.value.body if isinstance(table, Table) else []
    trailing_items = []
    while body and body[-1][0] is None:
        trailing_items.append(body.pop())
    table[key] = value
    body.extend(reversed(trailing_items))


def _write_file(path: Path, content: bytes, original_stat: os.stat_result) -> None:
    """Write atomically, with the owner, group and mode of `original_stat`."""
    with write_atomically(path) as temporary_path, create_private_file(temporary_path) as file:
        # Only root may change the owner, but any member of the group may set the group.
        for uid, gid in ((-1, original_stat.st_gid), (original_stat.st_uid, -1)):
            with suppress(PermissionError):
                os.fchown(file.fileno(), uid, gid)
        os.fchmod(file.fileno(), stat.S_IMODE(original_stat.st_mode))
        file.write(content)
