"""A running guest with real systemd, vivid as its camera, two CAN links, a USB serial adapter and no network."""

import os
import socket
import subprocess

from hil.bench.device import wait_until
from hil.guest.disk import MACHINES

TIMEOUT_S = 7200  # software emulation is slow
EXIT_STATUS_PREFIX = "-- exit status "
# The Arm processor is a Raspberry Pi 5's.
MACHINE_OPTIONS = {"amd64": {"-cpu": "Nehalem"}, "arm64": {"-machine": "virt", "-cpu": "cortex-a76"}}
CONSOLES = {"amd64": "ttyS0", "arm64": "ttyAMA0"}


class Guest:
    def __init__(self, directory, architecture, serial_port):
        """Guest time counts instructions, so that slow emulation is not detected as a stall."""
        socket_path, console = directory / "shell", CONSOLES[architecture]
        socket_path.unlink(missing_ok=True)
        options = {
            "-accel": "tcg",
            **MACHINE_OPTIONS[architecture],
            "-m": "2G",
            "-display": "none",
            "-nic": "none",
            "-serial": f"file:{directory}/console.log",
            "-kernel": directory / "base/vmlinuz",
            "-initrd": directory / "base/initrd.img",
            "-append": f"root=/dev/vda rw console={console} mitigations=off systemd.wants=bench-shell.service",
            "-drive": f"file={directory}/disk,format=raw,if=virtio,cache=unsafe",
            "-virtfs": f"local,path={directory}/share,mount_tag=share,security_model=none,readonly=on",
            "-icount": "shift=0",
            "-object": "can-bus,id=can",
        }
        devices = [
            ("-chardev", f"socket,id=shell,path={socket_path},server=on,wait=off"),
            ("-chardev", f"serial,id=valves,path={os.path.realpath(serial_port)}"),
            ("-device", "virtio-serial"),
            ("-device", "virtserialport,chardev=shell,name=shell"),
            ("-device", "kvaser_pci,canbus=can"),
            ("-device", "qemu-xhci"),
            ("-device", "usb-serial,chardev=valves"),
        ]
        arguments = [argument for pair in [*options.items(), *devices] for argument in pair]
        self._qemu = subprocess.Popen([f"qemu-system-{MACHINES[architecture]}", *arguments])
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT_S)
        wait_until(
            lambda: self._qemu.poll() is not None or not self._socket.connect_ex(str(socket_path)), "QEMU", TIMEOUT_S
        )
        self._output_file = self._socket.makefile()

    def run(self, command, check=True):
        """Run `command` in a root shell, and return its output."""
        self._socket.sendall(f"({command}\n) </dev/null; printf '\\n%s\\n' \"{EXIT_STATUS_PREFIX}$?\"\n".encode())
        lines = []
        while not (line := self._output_file.readline()).startswith(EXIT_STATUS_PREFIX):
            assert line, "the guest has exited"
            lines.append(line)
        output = "".join(lines).strip()
        assert not check or line == f"{EXIT_STATUS_PREFIX}0\n", f"{command} failed in the guest:\n{output}"
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.run("journalctl -b -u sprayerd --no-pager >/dev/console; sync", check=False)
        finally:
            self._qemu.terminate()
            self._qemu.wait()
            self._socket.close()
