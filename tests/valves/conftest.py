import gc
import os
import sys
from contextlib import ExitStack, suppress

import pytest

from hil.bench.fixtures import device_factory, simulator_directory  # noqa: F401
from sprayerd.testing import DriverHarness

GPIO_MODULES = ("sprayerd.gpio_chips", "gpiod", "RPi", "sprayerd.valves.gpio_")


@pytest.fixture
def realtime_priority():
    """Match the valve process's scheduling: a pause would let the board's lease expire."""
    gc.disable()
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
    yield
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    gc.enable()


@pytest.fixture
def fresh_gpio_imports():
    def unload_modules():
        for name in [name for name in sys.modules if name.startswith(GPIO_MODULES)]:
            del sys.modules[name]

    unload_modules()
    yield
    unload_modules()


@pytest.fixture
def harness_factory(device_factory, monkeypatch, realtime_priority, fresh_gpio_imports):  # noqa: F811
    """Yield a function that opens a device's driver in a `DriverHarness`."""
    with ExitStack() as stack:

        def create_harness(device, ready=True, **overrides):
            if device.environment:
                monkeypatch.syspath_prepend(device.environment["PYTHONPATH"])
                monkeypatch.setenv("BENCH_HEADER", device.environment["BENCH_HEADER"])
            harness = DriverHarness(device.table | overrides, device.valve_count)
            stack.callback(harness.close)
            if ready:
                harness.run_until_ready()
            return harness

        yield create_harness
