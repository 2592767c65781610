"""The rate and the dual mode's blanket rate, which the operator may change on drivers that pulse."""

import math
from dataclasses import replace

from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.nozzle import DOSE_HEADROOM
from sprayerd.core.scheduling.plan import DoseSetting
from sprayerd.core.status import DoseStatus
from sprayerd.errors import SprayerError

DEFAULT_BLANKET_FRACTION, MAX_BLANKET_FRACTION = 0.3, 0.75  # of the rate


class DoseControl:
    def __init__(self, rig: Rig) -> None:
        self._rig, rules = rig, rig.rules
        self._rejection_reason, self._min_pulsed_l_ha = "", math.inf
        if not rules.rate_l_ha:
            self._rejection_reason = "the job has no rate: give the product its rate and the label's range"
        elif not all(nozzle.metering for nozzle in rig.nozzles):
            self._rejection_reason = "these valves cannot pulse fast enough, so the speed and the pressure set the rate"
        else:  # the shortest pulse, once in each length of the spray pattern
            min_ratio = max(nozzle.underdose_mps * nozzle.min_flow_s / nozzle.pattern_m for nozzle in rig.nozzles)
            self._min_pulsed_l_ha = math.ceil(max(1.0, rules.allowed_l_ha[0] * min_ratio))
        self.status = self._build_status(rules.rate_l_ha, None)

    def change_rates(self, rate_l_ha: float | None, blanket_l_ha: float | None, *, is_dual: bool) -> None:
        """Raise SprayerError, and change nothing, if a value is out of range or the dual mode is not possible."""
        status = self.status
        if rate_l_ha is not None and rate_l_ha != status.rate_l_ha:
            _check_range("rate_l_ha", rate_l_ha, status.rate_range_l_ha, status.rate_refusal)
            status = self._build_status(rate_l_ha, status.blanket_l_ha)
        if blanket_l_ha is not None:
            _check_range("blanket_l_ha", blanket_l_ha, status.blanket_range_l_ha, status.dual_refusal)
            status = replace(status, blanket_l_ha=blanket_l_ha)
        if is_dual and status.dual_refusal:
            raise SprayerError(f"mode dual is not possible: {status.dual_refusal}")
        self.status = status

    def get_setting(self, *, is_dual: bool) -> DoseSetting:
        rules, status = self._rig.rules, self.status
        if self._rejection_reason:
            return DoseSetting()
        return DoseSetting(
            0.0 if status.rate_l_ha == rules.rate_l_ha else (status.rate_l_ha or 0.0) / rules.allowed_l_ha[0],
            (status.blanket_l_ha or 0.0) / rules.allowed_l_ha[0] if is_dual else 0.0,
        )

    def _build_status(self, rate_l_ha: float, blanket_l_ha: float | None) -> DoseStatus:
        rules, min_l_ha = self._rig.rules, self._min_pulsed_l_ha
        if self._rejection_reason:
            return DoseStatus(rate_l_ha or None, None, self._rejection_reason, None, None, self._rejection_reason)
        rate_range = (
            min(max(rules.allowed_l_ha[0], min_l_ha), rules.rate_l_ha),
            max(math.floor(rules.allowed_l_ha[1] / DOSE_HEADROOM), rules.rate_l_ha),
        )
        status, max_l_ha = DoseStatus(rate_l_ha, rate_range), math.floor(MAX_BLANKET_FRACTION * rate_l_ha)
        if not rules.may_broadcast:
            return replace(status, dual_refusal="a blanket would kill the crop or turf: the product is not selective")
        if min_l_ha > max_l_ha:
            return replace(status, dual_refusal=f"the valves' shortest pulse already gives {min_l_ha:g} L/ha")
        blanket_l_ha = min(max(min_l_ha, blanket_l_ha or round(DEFAULT_BLANKET_FRACTION * rate_l_ha)), max_l_ha)
        return replace(status, blanket_l_ha=blanket_l_ha, blanket_range_l_ha=(min_l_ha, max_l_ha))


def _check_range(name: str, value: float, allowed_range: tuple[float, float] | None, rejection_reason: str) -> None:
    if allowed_range is None:
        raise SprayerError(f"{name} cannot be set: {rejection_reason}")
    if not allowed_range[0] <= value <= allowed_range[1]:
        raise SprayerError(f"{name} must be {allowed_range[0]:g} to {allowed_range[1]:g}, got {value:g}")
