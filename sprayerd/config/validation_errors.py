"""Formats validation errors as messages that name the key and the fix."""

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sprayerd.config.root import REGISTRIES

MAX_ERRORS = 12
UNITS = {
    "m": "metres",
    "mm": "millimetres",
    "ms": "milliseconds",
    "s": "seconds",
    "deg": "degrees",
    "kmh": "km/h",
    "mps": "metres a second",
    "lpm": "litres a minute",
    "l": "litres",
    "ha": "litres a hectare",
    "px": "pixels",
    "pct": "percent",
    "hz": "hertz",
    "k": "kelvin",
}
_BOUND_PHRASES = {"le": "at most", "lt": "under", "ge": "at least", "gt": "over"}


def format_validation_errors(error: ValidationError, root: type[BaseModel], document: dict[str, Any]) -> str:
    # A misspelt key is reported as both unknown and missing; the unknown-key error is more specific, so it sorts first.
    details = sorted(error.errors(), key=lambda detail: detail["type"] == "missing")
    lines = list(dict.fromkeys(_format_error(detail, root, document) for detail in details[:MAX_ERRORS]))
    overflow = [f"and {len(details) - MAX_ERRORS} more"] if len(details) > MAX_ERRORS else []
    return "\n".join(lines + overflow)


def _format_error(error: ErrorDetails, root: type[BaseModel], document: dict[str, Any]) -> str:
    key_path, key, known_keys = _resolve_location(error["loc"], root, document)
    error_type, context, value = error["type"], error.get("ctx", {}), error["input"]
    unit = UNITS.get(key.rpartition("_")[2])
    unit_suffix = f", in {unit}" if unit else ""
    if error_type in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key_path}: {_describe_unknown_key(key, known_keys, root)}"
    if error_type == "missing":
        return f"{key_path}: missing; add it{unit_suffix}"
    if error_type == "value_error":
        return f"{key_path}: {context['error']}" if key_path else str(context["error"])
    if error_type == "backend_name":
        return f"{key_path}.{error['msg']}"
    for bound, phrase in _BOUND_PHRASES.items():
        if bound in context:
            return f"{key_path}: {value!r} is out of range; it must be {phrase} {context[bound]:g}{unit_suffix}"
    if error_type.startswith(("float_", "finite_")):
        return f"{key_path}: {value!r:.40} is not a number; write a plain number{unit_suffix}"
    return f"{key_path}: {error['msg'].replace('Input should', f'{value!r:.40} should')}"


def _describe_unknown_key(key: str, known_keys: list[str], root: type[BaseModel]) -> str:
    for name in known_keys:
        stem, _, unit = name.rpartition("_")
        if unit in UNITS and key.lower() != name and stem in (key.lower(), key.lower().rpartition("_")[0]):
            return f"unknown key; use {name}, in {UNITS[unit]}"
    if matches := difflib.get_close_matches(key.lower(), known_keys, 1, 0.75):
        return f"unknown key; did you mean {matches[0]}?"
    for table, annotation in _get_fields(root).items():
        keys = [list(_get_fields(candidate)) for candidate in _iter_tables(annotation)]
        if known_keys not in keys and any(key in candidate for candidate in keys):
            return f"unknown key here; it belongs under [{table}]"
    return f"unknown key; the keys here are {', '.join(known_keys)}"


def _resolve_location(loc: tuple[int | str, ...], root: type, document: Any) -> tuple[str, str, list[str]]:
    """Return the key path as written in the file, its last key, and the valid keys of that table."""
    key_path, key, known_keys, tables = "", "", [], [root]
    registry = None
    for segment in loc:
        if isinstance(segment, int):
            if isinstance(document, list):
                key_path += f"[{segment + 1}]" if len(document) > 1 else ""
                document = document[segment] if segment < len(document) else None
        else:
            if registry and isinstance(document, dict):
                tables = [registry.select_model(document)]
            registry = None if key_path else REGISTRIES.get(segment)
            key_path, key = f"{key_path}.{segment}".lstrip("."), segment
            fields = {name: annotation for table in tables for name, annotation in _get_fields(table).items()}
            known_keys, tables = list(fields), list(_iter_tables(fields.get(segment)))
            document = document.get(segment) if isinstance(document, dict) else None
    return key_path, key, known_keys


def _get_fields(table: Any) -> dict[str, Any]:
    if issubclass(table, BaseModel):
        return {name: field.annotation for name, field in table.model_fields.items()}
    return {field.name: field.type for field in dataclasses.fields(table)}


def _iter_tables(annotation: Any) -> Iterator[type]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _iter_tables(argument)
    elif isinstance(annotation, type) and (issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation)):
        yield annotation
        for subclass in annotation.__subclasses__():
            yield from _iter_tables(subclass)
