"""Creates the fake device for each driver."""

from hil.bench.boards import RealBoard, SimulatedBoard
from hil.bench.header import FakeGpioHeader
from hil.bench.pipes import VirtualValves
from hil.bench.relays import LcusBoard, ModbusBoard

DRIVERS = ("board", "gpiod", "rpi-gpio", "lcus", "modbus")
SERIAL_DRIVERS = ("board", "lcus", "modbus")


def create_device(driver, directory, valve_count, *, simulator_directory=None, port=None, **options):
    """The valve board needs either `simulator_directory`, from build_simulator, or a real board's `port`."""
    if driver == "board" and port:
        return RealBoard(directory, valve_count, port, **options)
    if driver == "board":
        return SimulatedBoard(directory, valve_count, simulator_directory, **options)
    if driver == "lcus":
        return LcusBoard(directory, valve_count, **options)
    if driver == "modbus":
        return ModbusBoard(directory, valve_count, **options)
    if driver == "virtual":
        return VirtualValves(directory, valve_count)
    return FakeGpioHeader(directory, valve_count, driver, **options)
