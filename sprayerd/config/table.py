"""The base of every table in the configuration file."""

from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_booleans(cls, values: Any) -> Any:
        for key, field in cls.model_fields.items() if isinstance(values, dict) else ():
            is_boolean = bool in (field.annotation, *get_args(field.annotation))
            if not is_boolean and any(isinstance(item, bool) for item in as_list(values.get(key))):
                raise ValueError(f"{key} is not a boolean key; it cannot be true or false")
        return values


def as_list(value: Any) -> Any:
    """Wrap a single table or scalar in a list."""
    return value if isinstance(value, list | tuple) else [value]


def get_config_directory(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("directory", "."))


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return get_config_directory(info) / path.expanduser()


LocalPath = Annotated[Path, AfterValidator(_resolve_path)]  # relative to the configuration file
