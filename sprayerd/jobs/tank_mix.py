"""Computes the mix volume for the remaining field area, and the area that the tank level covers."""

import math
from typing import NamedTuple

from sprayerd.core.coverage.totals import CoverageTotals

M2_PER_HA = 10_000
RESERVE_FRACTION = 0.1
MIN_SAMPLE_M2 = 200.0  # a smaller sample gives an unreliable sprayed fraction


class MixInputs(NamedTuple):
    totals: CoverageTotals
    mode: str
    rate_l_ha: float | None
    blanket_l_ha: float | None
    concentration: float | None  # of the product, in its unit for each litre of mix
    field_area_ha: float | None
    tank_l: float | None
    tank_left_l: float | None
    scouted_m2: float = 0.0
    scouted_target_m2: float = 0.0
    area_ha: float | None = None  # these two are entered by the operator
    sprayed_pct: float | None = None


class TankMix(NamedTuple):
    area_ha: float | None
    sprayed_pct: float | None
    basis: str | None
    rate_l_ha: float | None
    scouted_ha: float
    missing: list[str]
    mix_l_ha: float | None = None  # for each hectare covered
    tank_left_ha: float | None = None
    needed_l: float | None = None
    mix_l: float | None = None
    tank_count: int | None = None
    load_l: float | None = None
    product_in_load: float | None = None


def compute_tank_mix(inputs: MixInputs) -> TankMix:
    totals, area_ha, rate_l_ha = inputs.totals, inputs.area_ha, inputs.rate_l_ha
    if area_ha is None and inputs.field_area_ha:
        area_ha = max(0.0, inputs.field_area_ha - (totals.sprayed_m2 + totals.clean_m2) / M2_PER_HA)
    basis, fraction = _estimate_sprayed_fraction(inputs)
    requirements = {
        "The field has no boundary: enter the area.": area_ha,
        "The share to spray is unknown: enter it, or scout the field while disarmed.": fraction,
        "The product has no rate.": rate_l_ha,
        "The product has no dose.": inputs.concentration,
        "The tank's level is unknown: refill it.": inputs.tank_left_l,
    }
    missing = [text for text, value in requirements.items() if value is None]
    sprayed_pct = None if fraction is None else 100 * fraction
    mix = TankMix(area_ha, sprayed_pct, basis, rate_l_ha, inputs.scouted_m2 / M2_PER_HA, missing)
    if fraction is None or rate_l_ha is None:
        return mix
    mix_l_ha = fraction * rate_l_ha + (1 - fraction) * (inputs.blanket_l_ha or 0.0) * (inputs.mode == "dual")
    left_l = inputs.tank_left_l
    mix = mix._replace(mix_l_ha=mix_l_ha, tank_left_ha=left_l / mix_l_ha if left_l is not None and mix_l_ha else None)
    if area_ha is None:
        return mix
    mix_l = max(0.0, (1 + RESERVE_FRACTION) * area_ha * mix_l_ha - (left_l or 0.0))
    load_l = min(mix_l, inputs.tank_l - (left_l or 0.0)) if inputs.tank_l else mix_l
    return mix._replace(
        needed_l=area_ha * mix_l_ha,
        mix_l=mix_l,
        tank_count=math.ceil(mix_l / inputs.tank_l) if inputs.tank_l else None,
        load_l=load_l,
        product_in_load=load_l * inputs.concentration if inputs.concentration else None,
    )


def _estimate_sprayed_fraction(inputs: MixInputs) -> tuple[str | None, float | None]:
    """Of the job so far and a scouting drive, the larger sample applies."""
    totals = inputs.totals
    treated_m2 = totals.sprayed_m2 + totals.clean_m2
    if inputs.sprayed_pct is not None:
        return "entered", inputs.sprayed_pct / 100
    if inputs.mode == "broadcast":
        return "broadcast", 1.0
    if treated_m2 >= max(MIN_SAMPLE_M2, inputs.scouted_m2):
        return "job", (totals.sprayed_m2 - totals.blanket_m2) / treated_m2
    if inputs.scouted_m2 >= MIN_SAMPLE_M2:
        return "scouting", min(1.0, inputs.scouted_target_m2 / inputs.scouted_m2)
    return None, None
