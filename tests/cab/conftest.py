import shutil
from contextlib import ExitStack

import pytest

from hil.bench.cab import MOSQUITTO, MOSQUITTO_SKIP_REASON, NOZZLE_COUNT, CabHarness
from hil.bench.pipes import VirtualValves
from tests.cab.page_object import start_browser


def _create_sprayer_factory(tmp_path_factory):
    with ExitStack() as stack:

        def start_sprayer(program=CabHarness.program, **tables):
            directory = tmp_path_factory.mktemp("sprayer")
            valves = stack.enter_context(VirtualValves(directory, NOZZLE_COUNT))
            sprayer = stack.enter_context(CabHarness(directory, valves, **tables))
            sprayer.program = program
            sprayer.start()
            return sprayer

        yield start_sprayer


@pytest.fixture
def start_sprayer(tmp_path_factory):
    """A factory that starts a daemon with the given configuration tables. It is killed at teardown."""
    yield from _create_sprayer_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_sprayer(tmp_path_factory):
    yield from _create_sprayer_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs a browser: apt install chromium chromium-driver")
    with start_browser() as browser:
        yield browser


@pytest.fixture(scope="session")
def needs_mosquitto():
    if not MOSQUITTO:
        pytest.skip(MOSQUITTO_SKIP_REASON)
