"""Reads the configuration file."""

import re
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import ValidationError
from tomlkit.exceptions import TOMLKitError

from sprayerd.config.root import VERSION, Config, Wiring
from sprayerd.config.validation_errors import format_validation_errors
from sprayerd.errors import SprayerError

MAX_FILE_BYTES = 256 * 1024
# A camera URL under the wrong key is quoted in the message, possibly truncated within its password.
_QUOTED_URL = re.compile(r"""(['"]\w+://).*?(?= should | is not |$)""", re.MULTILINE)


def read_document(path: Path) -> tomlkit.TOMLDocument:
    """Parse the file, preserving its comments and layout for editing."""
    if not path.is_file():
        hint = f"name ./{path.name} to use the one in this directory, or " if Path(path.name).is_file() else ""
        raise SprayerError(f"there is no configuration file {path}; {hint}write it with `sprayerd init {path}`")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SprayerError(f"{path} is over {MAX_FILE_BYTES // 1024} kB, so it is not a configuration file")
    try:
        return tomlkit.parse(path.read_text("utf-8-sig", "surrogateescape"))
    except (TOMLKitError, RecursionError) as error:
        raise SprayerError(f"{path} is not TOML saved as UTF-8: {error}") from error


def validate_config(values: dict[str, Any], path: Path) -> Config:
    """Validate `values`, resolving relative paths against the directory of `path`."""
    version = values.get("version", VERSION)
    if isinstance(version, int) and version > VERSION:
        raise SprayerError(f"{path} is version {version}, and this sprayerd reads up to {VERSION}: upgrade it")
    return _validate_model(Config, values, path)


def load_config_file(path: Path) -> Config:
    return validate_config(read_document(path).unwrap(), path)


def load_wiring(path: Path) -> Wiring:
    return _validate_model(Wiring, read_document(path).unwrap(), path)


def _validate_model[Root: Wiring](root: type[Root], values: dict[str, Any], path: Path) -> Root:
    absolute_path = path.absolute()
    try:
        return root.model_validate(values, context={"path": absolute_path, "directory": absolute_path.parent})
    except ValidationError as error:
        message = _QUOTED_URL.sub(r"\1...'", format_validation_errors(error, root, values))
        raise SprayerError(f"in {path}:\n  " + message.replace("\n", "\n  ")) from error
