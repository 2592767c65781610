"""The [cab] and [boom] tables.

These are plain dataclasses so that the service process need not import pydantic. Secrets are referenced by file path,
because a recording contains a copy of the configuration.
"""

import ipaddress
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, ClassVar, Self

from annotated_types import Interval, Len

MAX_SECTIONS = 32
MQTT_PORT, MQTT_TLS_PORT = 1883, 8883
NAME_PATTERN = re.compile(r"\w[\w .-]{0,31}")  # used in MQTT topics


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class _TlsConfig:
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    certificate_file: Path | None = None
    key_file: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate_file is None) != (self.key_file is None):
            raise ValueError("give both certificate_file and key_file, or neither")

    def resolve_paths(self, directory: Path) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self, **{key: directory / path.expanduser() for key, path in values.items() if isinstance(path, Path)}
        )


@dataclass(frozen=True, kw_only=True)
class CabConfig(_TlsConfig):
    enabled: bool = True
    listen: str = "127.0.0.1"
    port: Annotated[int, Interval(ge=0, le=65535)] = 8420  # 0 selects a free port
    token_file: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            ipaddress.ip_address(self.listen)
        except ValueError:
            raise ValueError(
                f'listen = {self.listen!r:.40} is not an address; "127.0.0.1" is this computer, "0.0.0.0" every network'
            ) from None

    @property
    def needs_token(self) -> bool:
        return self.token_file is not None or not is_loopback(self.listen)


@dataclass(frozen=True, kw_only=True)
class BoomConfig(_TlsConfig):
    name: str = "boom"
    sections: Annotated[tuple[str, ...], Len(2, MAX_SECTIONS)]  # from the left
    section: str
    broker: Annotated[str, Len(1, 253)]
    port: Annotated[int, Interval(ge=1, le=65535)] | None = None
    username: Annotated[str, Len(1, 200)] | None = None
    password_file: Path | None = None
    tls: bool | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (self.name, *self.sections):
            if not NAME_PATTERN.fullmatch(name):
                raise ValueError(
                    f"{name!r:.40} cannot be a name; use up to 32 letters, digits, spaces, dots and dashes"
                )
        if len(set(self.sections)) < len(self.sections):
            raise ValueError(f"sections lists a name twice in {list(self.sections)}; names must be unique")
        if self.section not in self.sections:
            raise ValueError(f"section = {self.section!r:.40} is not one of sections: {', '.join(self.sections)}")
        if re.search(r"[/\s@]", self.broker) or self.broker.count(":") == 1:
            raise ValueError("broker must be only a host name or address; port, tls and username are separate keys")
        if (self.username is None) != (self.password_file is None):
            raise ValueError("give both username and password_file, or neither")
        if self.tls is False and (self.ca_file or self.certificate_file):
            raise ValueError("tls = false would leave ca_file and certificate_file unused; remove one or the other")
        if not (self.username or self.certificate_file):
            raise ValueError(
                "any broker client could arm the boom without authentication; give username and password_file"
            )

    @property
    def uses_tls(self) -> bool:
        if self.tls is None:
            return bool(self.ca_file or self.certificate_file) or not is_loopback(self.broker)
        return self.tls

    @property
    def broker_port(self) -> int:
        return self.port or (MQTT_TLS_PORT if self.uses_tls else MQTT_PORT)
