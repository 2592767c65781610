from hil.bench.fixtures import device_factory, simulator_directory  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--port", help="run on the valve board at this serial port; its outputs will switch")
