"""The tank mix, against figures worked out by hand."""

import pytest

from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.jobs.tank_mix import MixInputs, compute_tank_mix

# 2 ha of a 42 ha field are done, with a fifth sprayed. The mix is 100 L/ha, with 2 L of product.
INPUTS = MixInputs(CoverageTotals(sprayed_m2=4000, clean_m2=16_000), "spot", 100, 30, 0.02, 42, 600, 100)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"basis": "job", "needed_l": 800, "mix_l": 780, "tank_count": 2, "load_l": 500, "product_in_load": 10}),
        ({}, {"tank_left_ha": 5}),
        ({"mode": "dual"}, {"mix_l_ha": 44, "needed_l": 1760}),
        ({"mode": "broadcast"}, {"basis": "broadcast", "needed_l": 4000, "tank_left_ha": 1}),
        ({"scouted_m2": 30_000, "scouted_target_m2": 1500}, {"basis": "scouting", "needed_l": 200, "load_l": 120}),
        ({"area_ha": 1, "sprayed_pct": 0}, {"basis": "entered", "mix_l": 0, "tank_left_ha": None}),
        ({"totals": CoverageTotals(sprayed_m2=10)}, {"basis": None, "mix_l": None}),
        ({"field_area_ha": None}, {"tank_left_ha": 5, "mix_l": None}),
    ],
)
def test_tank_mix(changes, expected):
    mix = compute_tank_mix(INPUTS._replace(**changes))
    assert {name: getattr(mix, name) for name in expected} == pytest.approx(expected)
    assert bool(mix.missing) == (mix.mix_l is None)
