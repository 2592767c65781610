"""Checks that the installed unit can reach what the configuration needs. `doctor` itself runs outside its sandbox."""

from collections.abc import Iterator

from sprayerd.commissioning.can_links import list_socketcan_sources
from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import INSTALL_COMMAND, Host
from sprayerd.config.root import Config

UNIT_QUERY = ("systemctl", "show", "sprayerd", "--property=LoadState,SubState,PrivateTmp,ExecStartPre,Wants")
ARGUS_QUERY = ("systemctl", "is-active", "nvargus-daemon")


def check_service(host: Host, config: Config, *, uses_gpu: bool) -> Iterator[DiagnosticResult]:
    uses_argus = any(camera.kind == "argus" for camera in config.camera)
    if uses_argus and host.run_command(*ARGUS_QUERY) != "active":
        fix = "`sudo systemctl enable --now nvargus-daemon`"
        yield DiagnosticResult("problem", "Argus", "nvargus-daemon is not running", fix)
    lines = host.run_command(*UNIT_QUERY).splitlines()
    if "LoadState=loaded" not in lines:
        return
    fix = f"Run {INSTALL_COMMAND}."
    if uses_argus and "PrivateTmp=no" not in lines:
        yield DiagnosticResult("problem", "Service", "its private /tmp hides Argus's socket", fix)
    if uses_gpu and not any("cuInit" in line for line in lines):
        yield DiagnosticResult("warning", "Service", "its sandbox cannot load nvidia-uvm after a reboot", fix)
    if list_socketcan_sources(config) and not any("sprayerd-can.service" in line for line in lines):
        yield DiagnosticResult("warning", "Service", "nothing brings the CAN link up after a reboot", fix)
    if "SubState=auto-restart" in lines or "SubState=failed" in lines:
        yield DiagnosticResult("problem", "Service", "it fails to start", "`journalctl -u sprayerd -n 20` says why.")
