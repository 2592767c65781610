"""`rows` on drawn fields, given the true plant mask.

python -m benchmarks.detectors_rows
"""

from dataclasses import replace

import numpy as np

from hil.bench.row_field import RowField, score_rows

SEEDS = range(100, 105)
FIELDS = {
    "Rows 50 cm apart, a 10 cm plant every 10 cm": RowField(),
    "4 cm seedlings": RowField(plant_radius_m=0.02, plant_spacing_m=0.06),
    "75 cm rows, a 6 cm plant every 18 cm": RowField(row_spacing_m=0.75, plant_spacing_m=0.18, plant_radius_m=0.03),
    "60 cm rows, a 24 cm plant every 40 cm": RowField(row_spacing_m=0.6, plant_spacing_m=0.4, plant_radius_m=0.12),
    "17 cm rows": RowField(row_spacing_m=0.17, plant_spacing_m=0.03, plant_radius_m=0.03),
    "80 weeds per m²": RowField(weeds_per_m2=80),
    "Every third row at 25% emergence": RowField(weak_row_emergence=0.25),
    "A 3 m gap in every row": RowField(gap_m=(14, 17)),
    "A curve of 8 m radius": RowField(curvature_per_m=1 / 8),
    "A curve of 15 m radius, camera pitched 40°": RowField(curvature_per_m=1 / 15, pitch_deg=40),
    "Rows cross the track for the second half": RowField(headland_m=15),
    "No crop, 10 weeds per m²": RowField(emergence=0),
    "No crop, 80 weeds per m²": RowField(emergence=0, weeds_per_m2=80),
}


def main() -> None:
    print("| Field | Ground classified | Weed area targeted | Crop area targeted |\n|---|---|---|---|")
    for name, field in FIELDS.items():
        scores = np.mean([score_rows(replace(field, seed=seed)) for seed in SEEDS], axis=0)
        print("| {} | {:.0f}% | {:.0f}% | {:.1f}% |".format(name, *scores), flush=True)


if __name__ == "__main__":
    main()
