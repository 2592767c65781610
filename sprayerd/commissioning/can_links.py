"""Brings up the CAN links that a configuration names. sprayerd-can.service runs this with CAP_NET_ADMIN."""

import subprocess
import sys
from pathlib import Path

from sprayerd.config.file import load_config_file
from sprayerd.config.root import Config
from sprayerd.config.speed import CanConfig
from sprayerd.errors import SprayerError

CAN_LINK_TYPE = "280"  # ARPHRD_CAN
LINK_UP = 0x1  # IFF_UP


def list_can_links(root: Path = Path("/")) -> dict[str, bool]:
    """Return whether each CAN link is up, by name."""
    return {
        path.parent.name: bool(int(path.with_name("flags").read_text(), 16) & LINK_UP)
        for path in sorted(root.glob("sys/class/net/*/type"))
        if path.read_text().strip() == CAN_LINK_TYPE
    }


def list_socketcan_sources(config: Config) -> list[CanConfig]:
    return [
        source
        for source in config.speed
        if isinstance(source, CanConfig) and source.interface == "socketcan" and source.path is None
    ]


def build_link_command(source: CanConfig, root: Path = Path("/")) -> list[str]:
    command = ["ip", "link", "set", "dev", str(source.channel), "up"]
    if (root / "sys/devices/virtual/net" / str(source.channel)).exists():  # vcan and slcan take no bitrate here
        return command
    # ISOBUS has one bitrate, and J1939 two. At a default that may be wrong, the adapter must not send error frames.
    is_bitrate_assumed = source.source == "j1939" and "bitrate" not in source.model_fields_set
    return [
        *command,
        "type",
        "can",
        "bitrate",
        str(source.bitrate),
        *(["listen-only", "on"] if is_bitrate_assumed else []),
    ]


def bring_up_links(config: Config, root: Path = Path("/")) -> None:
    """Other links are left down: an adapter at the wrong bitrate disturbs the vehicle's bus with error frames."""
    for source in list_socketcan_sources(config):
        if list_can_links(root).get(str(source.channel)) is False:
            subprocess.run(build_link_command(source, root), check=True)


if __name__ == "__main__":
    try:
        bring_up_links(load_config_file(Path(sys.argv[1])))
    except (SprayerError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
