"""The metadata of a model file."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from sprayerd.detectors.model.field_summary import FieldSummary
from sprayerd.errors import SprayerError

METADATA_KEY = "sprayerd"
CPU_GRAPH_KEY = "sprayerd.cpu_graph"  # optional: the 8-bit quantized graph in base64, used without a GPU
FORMAT_VERSION = 2  # 2 added `field_summary`, and the graph output that it summarizes

Method = Literal["dense", "tiles", "boxes", "hash", "stems", "yolo"]
Role = Literal["spray", "protect", "ignore"]


class ModelInfo(BaseModel):
    """Stored as JSON in the ONNX file's metadata, under METADATA_KEY."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: int = FORMAT_VERSION
    method: Method
    classes: dict[str, Role] = Field(min_length=1)  # in the order of the network's outputs, with default roles
    input_size: tuple[PositiveInt, PositiveInt] | None = None  # width, height; None accepts any size
    m_per_px: float | None = Field(None, gt=0)  # expected ground sample distance; None accepts any
    threshold: float = Field(0.5, gt=0, lt=1)
    training_data: str = ""
    field_summary: FieldSummary | None = None
    extras: dict[str, Any] = {}  # method-specific fields


def parse_model_info(text: str | None, file_name: str) -> ModelInfo:
    if text is None:
        raise SprayerError(f"{file_name} is not a sprayerd model. If it is a YOLO file, use `sprayerd import` first.")
    try:
        fields = json.loads(text)
        # Checked first, as a later format may have changed any other field.
        if fields["version"] > FORMAT_VERSION:
            raise SprayerError(
                f"{file_name} has model format {fields['version']}, and this sprayerd reads up to {FORMAT_VERSION}. "
                "Upgrade sprayerd."
            )
        return ModelInfo.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise SprayerError(f"{file_name} has invalid metadata: {location}: {first_error['msg']}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise SprayerError(f"{file_name} has invalid metadata: {error!r}") from error


def resolve_roles(info: ModelInfo, spray: list[str] | None, protect: list[str] | None) -> dict[str, Role]:
    """Return each class's role after applying the `spray` and `protect` overrides.

    A list that is not None is exhaustive: an omitted class with that default role becomes `ignore`.
    """
    names_by_casefold = {name.casefold(): name for name in info.classes}
    names_by_role: dict[Role, list[str] | None] = {"spray": spray, "protect": protect}
    overrides: dict[str, Role] = {}
    for role, names in names_by_role.items():
        for requested in names or ():
            name = requested if requested in info.classes else names_by_casefold.get(requested.casefold())
            if name is None:
                raise SprayerError(
                    f"detector.{role}: the model has no class {requested!r}. Classes: {', '.join(info.classes)}."
                )
            if overrides.setdefault(name, role) != role:
                raise SprayerError(f"detector.spray and detector.protect both name {name!r}. Remove it from one.")
    return {
        name: overrides.get(name, default if names_by_role.get(default) is None else "ignore")
        for name, default in info.classes.items()
    }
