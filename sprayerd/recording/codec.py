"""Converts between dataclasses and the bytes of MCAP messages, under the names in `schemas`."""

import base64
import dataclasses
import json
import math
from compression import zstd
from functools import cache
from io import BytesIO
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from sprayerd.core.events import Observation
from sprayerd.recording.schemas import SCHEMAS

# One zstd frame: a line of JSON that gives the type and shape of each array, then their bytes in that order.
OBSERVATION_ENCODING = "sprayerd.look"
MAX_OBSERVATION_BYTES = 256 * 1024**2


def get_topic(message_type: type) -> str:
    return SCHEMAS[message_type].topic


def build_json_schema(message_type: type) -> bytes:
    _, definitions = msgspec.json.schema_components([_get_stored_type(message_type)])
    return msgspec.json.encode(definitions.pop(SCHEMAS[message_type].name) | {"$defs": definitions})


def encode_message(message: object) -> bytes:
    arrays: list[bytes] = []
    line = json.dumps(_to_builtins(message, arrays), ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return zstd.compress(b"".join([line, b"\n", *arrays])) if isinstance(message, Observation) else line


def decode_message[Message](message_type: type[Message], data: bytes | memoryview) -> Message:
    """Raise ValueError for damaged data."""
    if message_type is not Observation:
        stored = get_decoder(message_type).decode(data)  # type: ignore[arg-type]
        return msgspec.convert(stored, message_type, from_attributes=True)
    try:
        size_bytes = zstd.get_frame_info(data).decompressed_size
        if size_bytes is None or size_bytes > MAX_OBSERVATION_BYTES:
            raise ValueError(f"observation size must be 0 to {MAX_OBSERVATION_BYTES} bytes, got {size_bytes}")
        stream = BytesIO(zstd.decompress(data))
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error

    def read_array(_: type, header: Any) -> Any:
        dtype = np.dtype(header["dtype"])
        return np.frombuffer(stream.read(math.prod(header["shape"]) * dtype.itemsize), dtype).reshape(header["shape"])

    stored = msgspec.json.decode(
        stream.readline(), type=_get_stored_type(Observation), strict=False, dec_hook=read_array
    )
    return msgspec.convert(stored, message_type, from_attributes=True)


@cache
def get_decoder(message_type: type) -> msgspec.json.Decoder[Any]:
    """It returns a struct with the fields of `message_type`."""
    return msgspec.json.Decoder(_get_stored_type(message_type), strict=False)


@cache
def _get_stored_keys(message_type: type) -> dict[str, str]:
    """Map each field name to its stored key."""
    names = (field.name for field in dataclasses.fields(message_type))
    return dict(zip(names, SCHEMAS[message_type].keys.split(), strict=True))


@cache
def _get_stored_type(annotation: Any) -> Any:
    """Replace each dataclass in `annotation` with a struct that has the same fields, under their stored keys."""
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints = get_type_hints(annotation)
        fields = [
            (field.name, _get_stored_type(hints[field.name]), _get_default(field))
            for field in dataclasses.fields(annotation)
        ]
        return msgspec.defstruct(SCHEMAS[annotation].name, fields, rename=_get_stored_keys(annotation), frozen=True)
    if (origin := get_origin(annotation)) in (tuple, Union):
        return origin[tuple(map(_get_stored_type, get_args(annotation)))]
    return annotation


def _get_default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return msgspec.field(default_factory=field.default_factory)
    return msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default


def _to_builtins(value: Any, arrays: list[bytes]) -> Any:
    """msgspec would write a non-finite number as null, and reject a file name that is not Unicode."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str | dict):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, tuple | list | frozenset):
        return [_to_builtins(item, arrays) for item in value]
    if isinstance(value, np.generic):
        return _to_builtins(value.item(), arrays)
    if isinstance(value, np.ndarray):
        arrays.append(value.tobytes())
        return {"dtype": value.dtype.name, "shape": value.shape}
    return {key: _to_builtins(getattr(value, name), arrays) for name, key in _get_stored_keys(value.__class__).items()}
