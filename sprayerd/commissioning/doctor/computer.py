"""Checks of real-time priority, and of Raspberry Pi GPIO and power."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.daemon.valve_process.priority import VALVE_PRIORITY, enable_realtime

PERSISTENT_OUTPUTS_GLOB = "sys/module/pinctrl_*/parameters/persist_gpio_outputs"
LOW_VOLTAGE_ALARMS_GLOB = "sys/class/hwmon/*/in0_lcrit_alarm"


def check_priority() -> DiagnosticResult:
    with ThreadPoolExecutor(1) as executor:  # the priority applies only to this thread
        is_granted = executor.submit(enable_realtime, VALVE_PRIORITY, inherited=False).result()
    if is_granted:
        return DiagnosticResult("ok", "Priority", "real-time priority is granted")
    fix = "Spray through the service, which is granted it, or give this user an rtprio of 90 in limits.conf."
    return DiagnosticResult(
        "warning", "Priority", "this user has no real-time priority, so valves may be milliseconds late", fix
    )


def check_raspberry_pi(uses_gpio: bool, root: Path = Path("/")) -> list[DiagnosticResult]:
    results = []
    if uses_gpio and any(path.read_text().strip() == "Y" for path in root.glob(PERSISTENT_OUTPUTS_GLOB)):
        fix = r"`printf '\n[all]\ndtparam=strict_gpiod\n' | sudo tee -a /boot/firmware/config.txt`, then reboot."
        results.append(
            DiagnosticResult("problem", "GPIO", "a pin keeps its level if the daemon dies, so a valve stays open", fix)
        )
    if any(path.read_text().strip() == "1" for path in root.glob(LOW_VOLTAGE_ALARMS_GLOB)):
        fix = "Use a stronger supply, apart from the valves' own."
        results.append(DiagnosticResult("warning", "Power", "the computer's supply voltage is low", fix))
    return results
