"""One zip file for a bug report: the findings, the configuration, the log and the system, without secrets."""

import json
import platform
import re
import tomllib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.gpu_checks import GPU_QUERY
from sprayerd.commissioning.doctor.host import Host
from sprayerd.config.camera import redact_source
from sprayerd.config.file import load_config_file
from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically
from sprayerd.ipc.control_client import DaemonClient

REDACTED = "[redacted]"
MIN_SECRET_LENGTH = 4  # replacing shorter strings would garble the text
MAX_FILE_BYTES = 2**20
SYSTEM_FILES = ("etc/os-release", "proc/device-tree/model", "etc/nv_tegra_release", "proc/loadavg", "proc/meminfo")
SYSTEM_COMMANDS = (GPU_QUERY, ("df", "-h", "/", "/var/lib"), ("ip", "-details", "link", "show", "type", "can"))
LOG_COMMAND = ("journalctl", "--unit=sprayerd", "--unit=sprayerd-can", "--lines=2000", "--no-pager", "--no-hostname")
_SECRET_NAME = r"\w*(?:pass(?:w|phrase|code|\b|_)|pwd|token|secret|credential|key\b|auth)\w*"
_SECRET_KEY = re.compile(_SECRET_NAME, re.IGNORECASE)
_URL = re.compile(r"\b[a-z][a-z0-9+]{0,15}://(?:.*@)?\S*", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<![^\s\"'=])[^\s:\"'=]*:\S*@")  # a URL with a mistyped or missing scheme
_SECRET_ASSIGNMENT = re.compile(rf"""\b({_SECRET_NAME}["']?\s*[=:]\s*|Bearer )("[^"]*"|'[^']*'|\S+)""", re.IGNORECASE)


class Redactor:
    """Removes secrets by their syntax, and by their value once the configuration has revealed it."""

    def __init__(self, config_directory: Path) -> None:
        self._config_directory = config_directory
        self._secrets: set[str] = set()

    def redact_value(self, value: Any, key: str = "") -> Any:
        """Redact parsed TOML or JSON."""
        if isinstance(value, list | tuple):
            return [self.redact_value(item, key) for item in value]
        if _SECRET_KEY.fullmatch(key) and key.endswith("_file") and isinstance(value, str):
            self._secrets.add(_read_file(self._config_directory / Path(value).expanduser()).strip())
        elif _SECRET_KEY.fullmatch(key):
            self._secrets.add(str(value))
            return REDACTED
        if isinstance(value, dict):
            return {self.redact_text(name): self.redact_value(item, name) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        if match := re.search(r"://[^:/]*:(.*)@", value):
            self._secrets.add(match[1])
        if key == "source" and "://" in value:
            self._secrets.add(value.partition("://")[2] if value != redact_source(value) else "")
            return redact_source(value)
        return self.redact_text(value)

    def redact_text(self, text: str) -> str:
        variants = {variant for secret in self._secrets for variant in (secret, quote(secret, ""), unquote(secret))}
        for secret in sorted(variants, key=len, reverse=True):
            text = text.replace(secret, REDACTED) if len(secret) >= MIN_SECRET_LENGTH else text
        text = _CREDENTIALS.sub(f"{REDACTED}@", _URL.sub(lambda url: redact_source(url[0]), text))
        return _SECRET_ASSIGNMENT.sub(rf"\1{REDACTED}", text)


def _read_file(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_text("utf-8-sig", "replace")
    return ""


def _describe_system(host: Host) -> str:
    sections = {"platform": f"{platform.platform()}, Python {platform.python_version()}"}
    sections |= {f"/{path}": host.read_text(path) for path in SYSTEM_FILES}
    sections |= {" ".join(command): host.run_command(*command) for command in SYSTEM_COMMANDS}
    sections["packages"] = "\n".join(sorted(f"{package.name} {package.version}" for package in distributions()))
    return "".join(f"## {title}\n{text}\n\n" for title, text in sections.items() if text)


def write_bundle(output_path: Path, config_path: Path | None, results: Sequence[DiagnosticResult], host: Host) -> None:
    """The configuration is included as parsed values: a comment, or a file that is not TOML, may hold any secret."""
    redactor, documents = Redactor(config_path.parent if config_path else Path()), dict[str, object]()
    if config_path:
        with suppress(tomllib.TOMLDecodeError):
            documents["config.json"] = tomllib.loads(_read_file(config_path))
        with suppress(SprayerError, OSError):
            documents["status.json"] = msgspec.to_builtins(DaemonClient(load_config_file(config_path)).get_status())
    documents["findings.json"] = [result._asdict() for result in results]
    redactor.redact_value(documents.get("config.json"))  # collects the secrets' values before any text is written
    log = host.run_command(*LOG_COMMAND) or "The journal is empty, or only `sudo sprayerd doctor --bundle` can read it."
    with write_atomically(output_path) as path, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, document in documents.items():
            archive.writestr(name, json.dumps(redactor.redact_value(document), indent=1, default=str))
        archive.writestr("log.txt", redactor.redact_text(log))
        archive.writestr("system.txt", redactor.redact_text(_describe_system(host)))
