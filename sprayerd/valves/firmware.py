"""Builds the valve board's firmware, and flashes it."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from sprayerd.errors import SprayerError

SOURCE_PATH = Path(__file__).with_name("firmware_source") / "valves.c"
TIMEOUT_S = 120


class McuTarget(NamedTuple):
    mcu: str
    programmer: str


MCU_TARGETS = {
    "uno": McuTarget("atmega328p", "arduino"),
    "nano": McuTarget("atmega328p", "arduino"),
    "mega": McuTarget("atmega2560", "wiring"),
}


def _run_tool(command: list[str], hint: str = "") -> None:
    if shutil.which(command[0]) is None:
        raise SprayerError(f"{command[0]} is missing; run `sudo apt install gcc-avr avr-libc avrdude`")
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise SprayerError(f"{command[0]} did not finish in {TIMEOUT_S} s{hint}") from error
    if result.returncode:
        raise SprayerError(f"{command[0]} failed{hint}\n{result.stderr.strip()}")


def build_firmware(board: str, output_directory: Path) -> Path:
    """Return the path of the Intel HEX image. The ELF file is also written to `output_directory`."""
    elf_path, image_path = output_directory / f"valves-{board}.elf", output_directory / f"valves-{board}.hex"
    flags = [f"-mmcu={MCU_TARGETS[board].mcu}", "-std=gnu11", "-O2", "-Wall", "-Wextra"]
    _run_tool(["avr-gcc", *flags, "-o", str(elf_path), str(SOURCE_PATH)])
    _run_tool(["avr-objcopy", "-O", "ihex", str(elf_path), str(image_path)])
    return image_path


def flash_firmware(board: str, image_path: Path, port: str, old_bootloader: bool = False) -> None:
    mcu, programmer = MCU_TARGETS[board]
    baud = "57600" if old_bootloader else "115200"
    _run_tool(
        ["avrdude", "-p", mcu, "-c", programmer, "-P", port, "-b", baud, "-D", "-U", f"flash:w:{image_path}:i"],
        "; check valves.board and valves.port, and try --old-bootloader for a Nano",
    )
