"""Checks of a SocketCAN link."""

import re
import shlex

from sprayerd.commissioning.can_links import build_link_command, list_can_links
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import Host
from sprayerd.config.speed import CanConfig

BITRATE_TOLERANCE = 0.01  # the kernel reports the nearest bitrate that the controller's clock can make


def check_can_link(host: Host, subject: str, source: CanConfig) -> DiagnosticResult:
    name, bitrate = str(source.channel), source.bitrate
    if name not in (links := list_can_links(host.root)):
        fix = f"Set channel to one of: {', '.join(links)}." if links else "Plug the adapter in, or enable its overlay."
        return DiagnosticResult("problem", subject, f"there is no {name}", fix)
    up_command = f"sudo {shlex.join(build_link_command(source, host.root))}"
    if not links[name]:
        return DiagnosticResult("problem", subject, f"{name} is down", f"`{up_command}`")
    details = host.run_command("ip", "-details", "link", "show", "dev", name)
    if (match := re.search(r"\bbitrate (\d+)", details)) and abs(int(match[1]) / bitrate - 1) > BITRATE_TOLERANCE:
        text = f"{name} runs at {match[1]} bit/s, not the configured {bitrate}"
        fix = f"`sudo ip link set dev {shlex.quote(name)} down && {up_command}`, or set bitrate = {match[1]}."
        return DiagnosticResult("warning", subject, text, fix)
    if match := re.search(r"state (ERROR-WARNING|ERROR-PASSIVE|BUS-OFF)", details):
        fix = "Check the bitrate (ISOBUS is 250000), the wiring, and that the adapter's terminator is off."
        return DiagnosticResult("problem", subject, f"{name} has bus errors ({match[1]})", fix)
    return DiagnosticResult("ok", subject, f"{name} is up")
