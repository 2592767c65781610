"""Fixtures for both the bench and the drivers' own tests."""

from contextlib import ExitStack

import pytest

from hil.bench import boards
from hil.bench.devices import create_device


@pytest.fixture(scope="session")
def simulator_directory(build_once):
    if not boards.has_toolchain():
        pytest.skip(boards.TOOLCHAIN_SKIP_REASON)
    return build_once("simulator", boards.build_simulator)


@pytest.fixture
def device_factory(request, tmp_path):
    """Create the fake device for a driver. With --port, the valve board is a real one, and the others are skipped."""
    port = request.config.getoption("--port", None)
    with ExitStack() as stack:

        def create_fake_device(driver, valve_count, **options):
            if port and (driver != "board" or options.keys() - {"active_low"}):
                pytest.skip("needs a simulated device")
            if driver == "board":
                options |= (
                    {"port": port} if port else {"simulator_directory": request.getfixturevalue("simulator_directory")}
                )
            return stack.enter_context(create_device(driver, tmp_path, valve_count, **options))

        yield create_fake_device
