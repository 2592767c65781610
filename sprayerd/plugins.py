"""Creates the back end, built in or from a plug-in, that a configuration model names."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol

from sprayerd.errors import SprayerError


class BackendConfig(Protocol):
    # "module:attribute" of the class or factory. A string, so that validation imports no device library.
    backend: ClassVar[str]


def is_builtin(config: object) -> bool:
    return type(config).__module__.startswith("sprayerd.")


def format_exception_line(error: BaseException) -> str:
    return " ".join((str(error) if isinstance(error, SprayerError) else f"{type(error).__name__}: {error}").split())


def load_backend(config: BackendConfig, label: str) -> Callable[..., Any]:
    """Import `config.backend`. `label` names the back end in the error message."""
    try:
        factory: Callable[..., Any] = resolve_name(config.backend)
    except (Exception, SystemExit) as error:
        hint = f"; it needs {library}" if (library := getattr(config, "required_library", "")) else ""
        raise SprayerError(f"{label} cannot load ({format_exception_line(error)}){hint}") from error
    return factory


def create_backend(config: BackendConfig, label: str, *arguments: object) -> Any:
    """Return `backend(config, *arguments)`. Any exception from a plug-in becomes a SprayerError."""
    factory = load_backend(config, label)
    try:
        return factory(config, *arguments)
    except Exception as error:
        if is_builtin(config) or isinstance(error, SprayerError):
            raise
        raise SprayerError(f"{label} cannot open ({format_exception_line(error)})") from error
