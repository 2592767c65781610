"""`load_config`."""

from collections.abc import Mapping
from pathlib import Path

from sprayerd.api import StrPath
from sprayerd.config.file import read_document, validate_config
from sprayerd.config.root import Config


def load_config(path: StrPath, overrides: Mapping[str, object] | None = None) -> Config:
    """Read and validate a TOML file. `overrides` maps dotted keys, such as "spray.sensitivity", to new values."""
    values = read_document(Path(path)).unwrap()
    if overrides:
        from sprayerd.replay.config_overrides import apply_overrides  # imports the whole pipeline

        values = apply_overrides(values, dict(overrides))
    return validate_config(values, Path(path))
