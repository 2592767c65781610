"""Records the values that calibration has measured, so that `check` can name those that it has not."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sprayerd.config.editing import Changes, Key
from sprayerd.config.file import read_document
from sprayerd.config.root import Config
from sprayerd.config.speed import LogConfig, MeasuredConfig

OUTPUT_DIRECTORY_NAME = "calibration"
GNSS_SOURCES = "nmea", "agopengps"  # their nominal scale is exact
MAX_VALUES_PER_KEY = 8  # earlier ones count too, as a backup may be restored


def get_record_path(config_path: Path) -> Path:
    return config_path.parent / OUTPUT_DIRECTORY_NAME / f"{config_path.name}.measured.json"


def get_config_value(values: Mapping[str, Any], key: Key) -> Any:
    name, index, field_name = key
    tables = values.get(name, [])
    tables = tables if isinstance(tables, list) else [tables]
    return tables[index].get(field_name) if index < len(tables) else None


def render_record(config_path: Path, changes: Changes) -> str:
    """Return the record's text with `changes` added."""
    record = _read_record(config_path)
    for key, value in changes.items():
        record[_format_key(key)] = [*record.get(_format_key(key), []), value][-MAX_VALUES_PER_KEY:]
    return json.dumps(record)


def find_uncalibrated(config: Config) -> dict[str, list[int]]:
    """Return each step that is still to do, with its camera or source numbers. An edited value is not calibrated."""
    record, values = _read_record(config.path), read_document(config.path).unwrap()

    def is_measured(table: str, index: int, *names: str) -> bool:
        keys = [(table, index, name) for name in names]
        return all(get_config_value(values, key) in record.get(_format_key(key), []) for key in keys)

    cameras = list(enumerate(config.camera))
    numbered_steps = {
        "lens": [index + 1 for index, camera in cameras if camera.lens is None],
        "camera": [index + 1 for index, _ in cameras if not is_measured("camera", index, "height_m", "pitch_deg")],
        "position": [index + 1 for index, _ in cameras if not is_measured("camera", index, "ahead_m", "right_m")],
        "speed": [
            index + 1
            for index, source in enumerate(config.speed)
            if isinstance(source, MeasuredConfig)
            and not isinstance(source, LogConfig)
            and not is_measured("speed", index, "scale")
            and not (source.source in GNSS_SOURCES and is_measured("speed", index, "lag_ms"))
        ],
    }
    nozzle_keys = {"nozzles": ("right_m",), "timing": ("open_ms", "close_ms"), "flow": ("flow_lpm",)}
    return {step: numbers for step, numbers in numbered_steps.items() if numbers} | {
        step: [] for step, names in nozzle_keys.items() if not is_measured("nozzles", 0, *names)
    }


def _format_key(key: Key) -> str:
    return ".".join(map(str, key))


def _read_record(config_path: Path) -> dict[str, list[Any]]:
    try:
        record: dict[str, list[Any]] = json.loads(get_record_path(config_path).read_bytes())
    except OSError, ValueError:
        return {}
    return record
