"""The valve board: its compiled firmware in simavr, or a real Arduino."""

import shutil
import subprocess
import threading
import time
from pathlib import Path

import serial

from hil.bench.device import Device, wait_until
from hil.bench.relays import SWITCHES
from hil.bench.wire import FakeSerialPort, SerialDevice, set_realtime_priority
from sprayerd.valves import board_protocol, firmware

TOOLCHAIN_SKIP_REASON = "to simulate the valve board: sudo apt install gcc gcc-avr avr-libc libsimavr-dev libelf-dev"
SIMAVR_HEADERS = Path("/usr/include/simavr")

# The MCU pin for each Arduino pin, from the Arduino core's pin tables.
UNO_PINS = "D0 D1 D2 D3 D4 D5 D6 D7 B0 B1 B2 B3 B4 B5 C0 C1 C2 C3 C4 C5"
MEGA_D22_TO_D53 = "A0 A1 A2 A3 A4 A5 A6 A7 C7 C6 C5 C4 C3 C2 C1 C0 D7 G2 G1 G0 L7 L6 L5 L4 L3 L2 L1 L0 B3 B2 B1 B0"
WIRING = {  # wheel encoder, flow meter, the switches' port, alarm, valves
    "uno": ["D2", "C5", "C", "C3", *UNO_PINS.split()[3:13], *UNO_PINS.split()[18:]],
    "mega": ["E4", "E5", "F", "F3", *MEGA_D22_TO_D53.split()],
}


def has_toolchain():
    return SIMAVR_HEADERS.is_dir() and all(map(shutil.which, ["gcc", "avr-gcc"]))


def build_simulator(directory):
    """Compile the harness and both firmware images into `directory`."""
    source = Path(__file__).with_name("simulator.c")
    flags = ["-O2", "-std=gnu2x", "-Wall", "-isystem", SIMAVR_HEADERS]
    subprocess.run(["gcc", *flags, source, "-o", directory / "simulator", "-lsimavr", "-lelf", "-lutil"], check=True)
    for board in WIRING:
        firmware.build_firmware(board, directory)
    return directory


def _build_table(port, board, active_low, switches):
    switch_keys = dict.fromkeys(SWITCHES, True) if switches else {}
    return {"driver": "board", "port": str(port), "board": board, "active_low": active_low, **switch_keys}


class SimulatedBoard(Device):
    """A floating pin counts as off, as with the pull resistor in docs/wiring.md."""

    def __init__(
        self,
        directory,
        valve_count,
        simulator_directory,
        board="mega",
        active_low=False,
        clock_error=0.005,
        switches=False,
    ):
        super().__init__(valve_count)
        link = directory / "board"
        self.table = _build_table(link, board, active_low, switches)
        self._on_level = "0" if active_low else "1"
        self.levels = {}
        elf, mcu = simulator_directory / f"valves-{board}.elf", firmware.MCU_TARGETS[board].mcu
        self._process = subprocess.Popen(
            [simulator_directory / "simulator", elf, mcu, str(16e6 * (1 + clock_error)), link, *WIRING[board]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._reader_thread = threading.Thread(target=self._read_trace, daemon=True)
        self._reader_thread.start()
        wait_until(link.exists, "the simulator to start")

    def _read_trace(self):
        for line in self._process.stdout:
            if line[0].isdigit():  # simavr also prints log messages
                at_s, pin, level = line.split()
                if pin == "0":
                    self.alarm = level == self._on_level
                else:
                    self.levels[int(pin) - 1] = level
                    self._record_change(float(at_s), int(pin) - 1, level == self._on_level)

    def _send_line(self, line):
        print(line, file=self._process.stdin, flush=True)

    def reset(self):
        self._send_line("reset")

    def hang(self):
        self._send_line("hang")

    def unplug(self):
        self._send_line("unplug")

    def plug(self):
        self._send_line("plug")

    def set_noise(self, fraction):
        self._send_line(f"noise {fraction}")

    def set_contacts(self, mask):
        self._send_line(f"contacts {mask}")

    def set_flow_hz(self, valve, hz):
        """Set the flow meter's pulse rate that `valve` adds while it is open."""
        self._send_line(f"flow {valve + 1} {hz} {self._on_level}")

    def set_pressure_signal(self, volts):
        self._send_line(f"pressure {round(1000 * volts)}")

    def set_wheel_hz(self, hz):
        self._send_line(f"wheel {hz}")

    def close(self):
        self._process.stdin.close()
        assert self._process.wait() == 0
        self._reader_thread.join()
        self._process.stdout.close()


class RealBoard(SerialDevice, Device):
    """Proxies between the daemon and a flashed Arduino, and reads the pin levels in the board's status frames.

    Those arrive at least every 10 ms while it sprays, which limits the trace's resolution.
    """

    has_alarm = False

    def __init__(self, directory, valve_count, port, active_low=False):
        super().__init__(valve_count)
        self._port = serial.Serial(port, board_protocol.BAUD, timeout=0.01)
        self._status = None
        self._is_reading = True
        self.serial_port = FakeSerialPort(directory / "board", lambda data, _: self._port.write(data))
        self._reader_thread = threading.Thread(target=self._read_trace, daemon=True)
        self._reader_thread.start()
        status = wait_until(lambda: self._status, f"a board on {port} to respond; run `sprayerd flash` first")
        self.table = _build_table(
            self.serial_port.link, "mega" if status.valve_count > 12 else "uno", active_low, False
        )

    def _read_trace(self):
        set_realtime_priority()
        reader = board_protocol.BoardStatusReader()
        while self._is_reading:
            data = self._port.read(self._port.in_waiting or 1)
            self.serial_port.write(data)
            for self._status in reader.feed(data):
                for valve in range(self._status.valve_count):
                    self._record_change(time.monotonic(), valve, bool(self._status.open_mask >> valve & 1))

    def reset(self):
        self._port.dtr = False
        time.sleep(0.02)
        self._port.dtr = True

    def close(self):
        self._is_reading = False
        self._reader_thread.join()
        super().close()
        self._port.close()
