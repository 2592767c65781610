"""Enumerate cameras, serial ports, GPIO chips and CAN links, and check access permissions."""

import grp
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from serial.tools import list_ports

from sprayerd.commissioning.can_links import list_can_links
from sprayerd.commissioning.doctor.camera_checks import get_csi_source
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import Host

CH340_IDS = (("1a86", "7523"), ("1a86", "7522"), ("1a86", "5523"))
CH340_BUILD_COMMAND = (
    "git clone https://github.com/WCHSoftGroup/ch341ser_linux && cd ch341ser_linux/driver && make && sudo make install"
)
# A Raspberry Pi lists its codecs and image processors as video devices too.
NON_CAMERA_PREFIXES = ("bcm2835-", "pispbe", "rpivid", "rpi-hevc")


def find_devices(host: Host) -> list[DiagnosticResult]:
    results, root = [], host.root
    for subject, devices in (
        ("Cameras", _list_cameras(host)),
        ("Ports", _list_serial_ports(root)),
        ("GPIO", _list_gpio_chips(root)),
    ):
        device_results = []
        for path, name in devices:
            fix = get_access_fix(path)
            device_results.append(DiagnosticResult("warning" if fix else "ok", subject, f"{path}: {name}", fix or ""))
        results += device_results or [DiagnosticResult("ok", subject, "none found")]
    for name, is_up in list_can_links(root).items():
        results.append(DiagnosticResult("ok", "CAN", f"{name} is {'up' if is_up else 'down'}"))
    return [*results, *_check_ch340_adapters(host)]


def _check_ch340_adapters(host: Host) -> Iterator[DiagnosticResult]:
    """Report each adapter that is on the USB bus but has no serial port."""
    for device in sorted(host.root.glob("sys/bus/usb/devices/*")):
        usb_id = host.read_text(device / "idVendor"), host.read_text(device / "idProduct")
        if usb_id not in CH340_IDS or any(device.glob("*:*/tty*")):
            continue
        text = f"the CH340 adapter at USB {device.name} has no serial port"
        if not host.run_command("/sbin/modinfo", "--filename", "ch341"):
            fix = f"Use an FTDI or CP210x adapter, or a genuine Arduino; or build its driver: `{CH340_BUILD_COMMAND}`"
            yield DiagnosticResult("warning", "Ports", f"{text}: this kernel has no ch341 driver", fix)
        elif re.search(r"^[^#\n]*1a86/7523", host.read_text("usr/lib/udev/rules.d/85-brltty.rules"), re.MULTILINE):
            fix = "If nobody needs it, `sudo apt remove brltty`, then replug the adapter."
            yield DiagnosticResult("warning", "Ports", f"{text}: the braille service claims it", fix)
        else:
            yield DiagnosticResult("warning", "Ports", text, "`sudo modprobe ch341`, then replug the adapter.")


def get_access_fix(path: Path) -> str | None:
    """Return how to gain read and write access to `path`, or None if this user has it."""
    if not path.exists():
        return "It is not there. Plug it in, or put one of the devices listed above in the file."
    if os.access(path, os.R_OK | os.W_OK):
        return None
    file_stat = path.stat()
    if file_stat.st_gid and file_stat.st_mode & stat.S_IWGRP:
        with suppress(KeyError):
            group = grp.getgrgid(file_stat.st_gid).gr_name
            return f"This user may not open it: `sudo usermod -aG {group} $USER`, then log in again."
    return "Only its owner may open it. Run deploy/install.sh, which adds the udev rules."


def is_numbered_device(name: str) -> bool:
    """Return whether `name` has a number that the kernel assigns in the order of detection."""
    return name.startswith(("/dev/video", "/dev/ttyUSB", "/dev/ttyACM"))


def find_persistent_path(path: Path, link_directory: Path) -> Path:
    """Return the symlink to `path` in `link_directory`, which is stable across replugging, or else `path`."""
    return next((link for link in sorted(link_directory.glob("*")) if link.resolve() == path.resolve()), path)


def _list_cameras(host: Host) -> Iterator[tuple[Path, str]]:
    for node in sorted(host.root.glob("sys/class/video4linux/video*")):
        name = host.read_text(node / "name")
        # A camera's additional nodes provide only metadata.
        if host.read_text(node / "index") == "0" and not name.startswith(NON_CAMERA_PREFIXES):
            if source := get_csi_source(host, node.name):
                name += f', on the ribbon connector: use source = "{source}"'
            yield find_persistent_path(host.root / "dev" / node.name, host.root / "dev/v4l/by-path"), name


def _list_serial_ports(root: Path) -> Iterator[tuple[Path, str]]:
    for port in sorted(list_ports.comports()):
        name = "serial port" if port.description == "n/a" else port.description
        yield find_persistent_path(Path(port.device), root / "dev/serial/by-path"), name


def _list_gpio_chips(root: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(root.glob("dev/gpiochip*")):
        name = "GPIO chip"
        with suppress(ImportError, OSError):
            import gpiod

            with gpiod.Chip(str(path)) as chip:
                name = f'"{chip.get_info().label}", {chip.get_info().num_lines} lines'
        yield path, name
