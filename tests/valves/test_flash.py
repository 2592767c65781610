"""`sprayerd flash`, with the real compiler and avrdude against an Uno's bootloader on a pty."""

import shutil
import subprocess
import sys

import pytest

from hil.bench.wire import FakeSerialPort
from sprayerd.ipc import device_locks

CONFIG = '[nozzles]\nright_m = 0\n[valves]\ndriver = "board"\nboard = "uno"\nport = "uno"\nactive_low = false\n'
# STK500 version 1 (Atmel AVR061): the argument byte count of each command, excluding the 0x20 terminator.
ARGUMENT_BYTES = {0x41: 1, 0x42: 20, 0x55: 2, 0x56: 4, 0x74: 3}


class FakeBootloader:
    def __init__(self, link):
        self.memory = bytearray(b"\xff" * 32768)
        self._buffer, self._address = b"", 0
        self.serial_port = FakeSerialPort(link, self._receive_bytes)

    def _receive_bytes(self, data, _):
        self._buffer += data
        while len(buffer := self._buffer) >= 2:
            command, size_bytes = buffer[0], int.from_bytes(buffer[1:3], "big")
            length_bytes = 2 + {**ARGUMENT_BYTES, 0x45: buffer[1], 0x64: 3 + size_bytes}.get(command, 0)
            if len(buffer) < length_bytes:
                return
            self._buffer = buffer[length_bytes:]
            if command == 0x55:
                self._address = 2 * int.from_bytes(buffer[1:3], "little")
            page = slice(self._address, self._address + size_bytes)
            if command == 0x64:
                self.memory[page] = buffer[4 : 4 + size_bytes]
            responses = {0x41: b"\x04", 0x56: b"\0", 0x74: self.memory[page], 0x75: b"\x1e\x95\x0f"}
            self.serial_port.write(b"\x14" + responses.get(command, b"") + b"\x10")


def run_flash(directory, text=CONFIG):
    (directory / "rig.toml").write_text(text)
    return subprocess.run(
        [sys.executable, "-m", "sprayerd", "flash", directory / "rig.toml"], capture_output=True, text=True
    )


def test_flashed_image_matches_simulated_firmware(simulator_directory, tmp_path):
    if not shutil.which("avrdude"):
        pytest.skip("to flash: sudo apt install avrdude")
    bootloader = FakeBootloader(tmp_path / "uno")
    result = run_flash(tmp_path)
    bootloader.serial_port.unplug()
    assert result.returncode == 0, result.stderr
    subprocess.run(
        ["avr-objcopy", "-O", "binary", simulator_directory / "valves-uno.elf", tmp_path / "image"], check=True
    )
    assert bootloader.memory.startswith((tmp_path / "image").read_bytes())


def test_missing_table_or_locked_port_is_reported(tmp_path):
    assert 'no [valves] table with driver = "board"' in run_flash(tmp_path, "[nozzles]\nright_m = 0").stderr
    with device_locks.acquire_device_locks([str(tmp_path / "uno")])[0]:
        assert "systemctl stop" in run_flash(tmp_path).stderr


def test_missing_toolchain_or_board_is_reported(simulator_directory, tmp_path, monkeypatch):
    if shutil.which("avrdude"):
        assert "check valves.board and valves.port" in run_flash(tmp_path).stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install gcc-avr" in run_flash(tmp_path).stderr
