"""A real-time spot-sprayer controller. `__all__` is the public API, which docs/api.md describes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Importing onnxruntime otherwise creates a device identifier and queues events for upload. Every process of the
# program imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Each name is imported on first use, so that `import sprayerd` is fast and the valve process loads no NumPy.
_MODULES = {
    "Controller": "core.controller",
    "DaemonClient": "ipc.control_client",
    "Fault": "core.faults",
    "SprayerError": "errors",
    "Status": "core.status",
    "build_rig": "config.rig",
    "export_map": "api.recording",
    "load_config": "api.configuration",
    "load_detector": "api.detection",
    "open_recording": "api.recording",
    "replay_job": "api.replay",
}
__all__ = [
    "Controller",
    "DaemonClient",
    "Fault",
    "SprayerError",
    "Status",
    "build_rig",
    "events",
    "export_map",
    "load_config",
    "load_detector",
    "open_recording",
    "replay_job",
]

if TYPE_CHECKING:
    from sprayerd.api.configuration import load_config
    from sprayerd.api.detection import load_detector
    from sprayerd.api.recording import export_map, open_recording
    from sprayerd.api.replay import replay_job
    from sprayerd.config.rig import build_rig
    from sprayerd.core import events
    from sprayerd.core.controller import Controller
    from sprayerd.core.faults import Fault
    from sprayerd.core.status import Status
    from sprayerd.errors import SprayerError
    from sprayerd.ipc.control_client import DaemonClient
else:  # hidden from type checkers, which would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        if name == "events":
            return import_module("sprayerd.core.events")
        if name not in _MODULES:
            raise AttributeError(f"module 'sprayerd' has no attribute {name!r}")
        return getattr(import_module(f"sprayerd.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
