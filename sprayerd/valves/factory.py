"""Opens the driver that a [valves] table names."""

from collections.abc import Callable

from sprayerd.config.valves import ValvesConfig
from sprayerd.plugins import create_backend, load_backend
from sprayerd.valves.driver import ValveDriver


def load_driver(config: ValvesConfig) -> Callable[..., ValveDriver]:
    """Import the backend. A process that may need an emergency shutoff calls this in advance, to reduce its latency."""
    return load_backend(config, f'the "{config.driver}" valve driver')


def open_driver(config: ValvesConfig, valve_count: int) -> ValveDriver:
    """Open the device and close its valves."""
    driver: ValveDriver = create_backend(config, f'the "{config.driver}" valve driver', valve_count)
    return driver
