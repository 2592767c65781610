"""Finds the configuration model of a table through entry points. Only the model that a table names is imported."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import SerializationInfo, TypeAdapter, ValidationInfo
from pydantic_core import PydanticCustomError

from sprayerd.errors import SprayerError
from sprayerd.plugins import format_exception_line

_scan_entry_points = cache(entry_points)
_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class Registry[Model]:
    group: str
    base: type[Model]
    key: str  # the key of the table that selects the back end
    infer_name: Callable[[dict[str, Any]], object] | None = None  # replaces the lookup of `key`

    def list_names(self) -> list[str]:
        return sorted(_scan_entry_points().select(group=self.group).names)

    def load_model(self, name: object) -> type[Model]:
        entry_point = self._find_entry_point(name)
        try:
            model = entry_point.load()
            if not (isinstance(model, type) and issubclass(model, self.base) and hasattr(model, "backend")):
                raise TypeError(f"expected a subclass of {self.base.__name__} with a `backend` attribute")
            _get_adapter(model)
        except (Exception, SystemExit) as error:
            cause = format_exception_line(error)
            raise SprayerError(f'the plug-in "{name}" ({entry_point.value}) cannot load: {cause}') from error
        return model

    def select_model(self, table: dict[str, Any]) -> type[Model]:
        return self.load_model(self.infer_name(table) if self.infer_name else table.get(self.key))

    def parse_table(self, table: dict[str, Any], context: object = None) -> Model:
        config: Model = _get_adapter(self.select_model(table)).validate_python(table, context=context)
        return config

    def specialize_config(self, config: Model) -> Model:
        """Convert an instance of `base` itself, as code constructs it, to the model of the back end that it selects."""
        if type(config) is not self.base:
            return config
        return self.parse_table(_get_adapter(self.base).dump_python(config, exclude_unset=True))

    def validate_field(self, value: object, info: ValidationInfo) -> object:
        """The pydantic validator that runs before that of a `base` field."""
        return self.parse_table(value, info.context) if isinstance(value, dict) else value

    def serialize_field(self, value: object, info: SerializationInfo) -> Any:
        """The pydantic serializer for a dataclass field, for which SerializeAsAny ignores `exclude_none`."""
        mode: Any = info.mode
        return _get_adapter(type(value)).dump_python(value, mode=mode, exclude_none=info.exclude_none)

    def _find_entry_point(self, name: object) -> EntryPoint:
        if not (names := self.list_names()):
            raise SprayerError(f"no {self.group} entry points are installed; reinstall sprayerd with pip")
        if name not in names:
            message = f"{name!r:.40} is not known; use one of {', '.join(map(repr, names))}, or install its plug-in"
            context = {"key": self.key, "problem": "missing; add it" if name is None else message}
            raise PydanticCustomError("backend_name", "{key}: {problem}", context)
        matches = list(_scan_entry_points().select(group=self.group, name=name))
        # A plug-in never replaces a built-in back end.
        matches = [match for match in matches if match.module.startswith("sprayerd.")] or matches
        if len(targets := sorted({match.value for match in matches})) > 1:
            raise SprayerError(f'the plug-in "{name}" is registered as {" and ".join(targets)}; uninstall one')
        return matches[0]
