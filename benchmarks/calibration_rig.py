"""Corrects a simulated rig's wrong configuration, by the calibration commands alone.

python -m benchmarks.calibration_rig [SEEDS]
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from typer.testing import CliRunner

from hil.bench.calibration_scene import LensCamera, Optics, build_mount
from sprayerd.cli.main import app
from sprayerd.config.file import load_config_file
from sprayerd.config.nozzles import NozzlesConfig
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive, IdealSpeedSource
from sprayerd.simulation.field import BARE_START_M, WEED_BGR, generate_disc_field
from sprayerd.simulation.score import compute_weed_hits, compute_wet_mask

CONFIG_TEXT = """\
[[camera]]
source = "/dev/simulated"
height_m = 1.0
ahead_m = 1.2
pitch_deg = 10.0
hfov_deg = 65.0

[detector]
model = "green"

[nozzles]
right_m = [-0.35, -0.25, -0.15, -0.05, 0.05, 0.15, 0.25, 0.35]
width_m = 0.11
open_ms = 12
close_ms = 8
flight_ms = 30

[speed]
source = "fixed"
kmh = 7.2

[valves]
driver = "virtual"
"""
NOZZLE_COUNT = 8
READING_ERROR_M = 0.002
MARKER_M = 0.2
STEP_SEQUENCES = (
    (("marked_boards", "typed_spots", "timing"), {}),
    (("lens", "marked_boards", "photographed_spots", "timing"), {"barrel": True}),
    # The timing passes must find the camera's distance ahead. Nothing here measures yaw.
    (("unmarked_board", "photographed_spots", "timing"), {"yaw_deg": 0}),
)


class MisconfiguredRig:
    """It differs from its file by 10 cm in height, 5° in pitch, 8 cm in each offset, 40 ms in lag, and two hoses."""

    def __init__(self, directory, seed, barrel=False, yaw_deg=2):
        self.rng = rng = np.random.default_rng(seed)
        self.directory, self.path = directory, directory / "rig.toml"
        self.path.write_text(CONFIG_TEXT)
        height, pitch, ahead, right = rng.choice([-1, 1], 4).tolist()
        mount = build_mount(
            height_m=1 + 0.1 * height,
            pitch_deg=10 + 5 * pitch,
            ahead_m=1.2 + 0.08 * ahead,
            right_m=0.08 * right,
            roll_deg=rng.uniform(-2, 2),
            yaw_deg=rng.uniform(-yaw_deg, yaw_deg),
        )
        self.optics, self._barrel = Optics(mount), barrel
        if barrel:
            self.optics = replace(self.optics.replace_mount(hfov_deg=68), k1=-0.2, k2=0.05, off_centre_px=(6, -4))
        positions_m = 0.1 * np.arange(NOZZLE_COUNT) - 0.35 + 0.08 * right + rng.uniform(-0.004, 0.004, NOZZLE_COUNT)
        self.nozzles = NozzlesConfig(right_m=positions_m.tolist(), width_m=0.11, open_ms=52, close_ms=38, flight_ms=30)
        self.hoses = np.arange(NOZZLE_COUNT)  # the nozzle that each of the driver's channels really feeds
        swapped = rng.choice(NOZZLE_COUNT, 2, replace=False)
        self.hoses[swapped] = swapped[::-1]

    def calibrate(self, *steps):
        return [getattr(self, f"calibrate_{step}")() for step in steps]

    def run_step(self, step, *options):
        result = CliRunner().invoke(app, ["calibrate", step, str(self.path), *map(str, options), "--json"])
        if result.exit_code:
            raise result.exception
        return json.loads(result.stdout)

    def calibrate_lens(self):
        files = [self._save_image(f"lens{n}", image) for n, image in enumerate(self.optics.render_lens_views(self.rng))]
        return self.run_step("lens", *(f"--image={file}" for file in files))

    def calibrate_marked_boards(self):
        options = ["--board", "9x6", "--square-mm", 40]
        for number, spot in enumerate((1.35 - 0.2j, 1.45 + 0.2j)):
            position = complex(self._add_reading_error(spot.real), self._add_reading_error(spot.imag))
            image = self.optics.render_board(position, self.rng, turn_deg=self.rng.uniform(-1, 1))
            options += ["--image", self._save_image(f"board{number}", image), "--at", f"{spot.real},{spot.imag}"]
        return self.run_step("camera", *options)

    def calibrate_unmarked_board(self):
        image = self._save_image(
            "board", self.optics.render_board(self.optics.get_ground_point(), self.rng, turn_deg=10)
        )
        return self.run_step("camera", "--image", image, "--board", "9x6", "--square-mm", 40)

    def calibrate_typed_spots(self):
        return self.run_step(
            "nozzles", "--spots-m=" + ",".join(f"{self._add_reading_error(m):.3f}" for m in self._get_spots_m())
        )

    def calibrate_photographed_spots(self):
        marks = self.optics.get_ground_point().real + 0.07 * (np.arange(NOZZLE_COUNT) - 3.5) + 1j * self._get_spots_m()
        return self.run_step(
            "nozzles", "--image", self._save_image("marks", self.optics.render_wet_marks(marks, 0.11, self.rng))
        )

    def calibrate_timing(self, speeds_mps=(1, 3)):
        passes = []
        for speed_mps in speeds_mps:
            field = generate_disc_field(BARE_START_M + 1.2, 2.0, [])
            row, column = round(BARE_START_M / field.m_per_px) + self.rng.integers(150, 250), 500
            column += round(self.nozzles.right_m[4] / field.m_per_px)
            half_rows = round(MARKER_M / 2 / field.m_per_px)
            field.image[row - half_rows : row + half_rows, column - 15 : column + 15] = WEED_BGR
            drive, pulses = self._simulate_pass(field, speed_mps)
            (ends_m,) = [self._get_stripe_m(drive, pulse) for pulse in pulses if pulse.nozzle == 5]
            start_mm, end_mm = (round(1000 * self._add_reading_error(end_m - row * field.m_per_px)) for end_m in ends_m)
            passes.append(f"--pass={3.6 * speed_mps:.1f},{start_mm},{end_mm}")
        return self.run_step("timing", *passes)

    def measure_placement(self, weeds=100):
        """At 2 m/s: the percentage of discs hit, and the 95th percentile from a disc to its stripe's centre, in mm."""
        rng, centre_m = np.random.default_rng(0), np.mean(self.nozzles.right_m)
        # Each third of the boom in turn, so that no two discs share a stripe.
        across_m = centre_m + 0.26 * (np.arange(weeds) % 3 - 1) + rng.uniform(-0.11, 0.11, weeds)
        along_m = BARE_START_M + 0.2 + 0.27 * np.arange(weeds) + rng.uniform(0, 0.03, weeds)
        field = generate_disc_field(
            along_m[-1] + 0.5, 2.0, list(zip(along_m, across_m, rng.uniform(0.01, 0.03, weeds), strict=True))
        )
        drive, pulses = self._simulate_pass(field, 2.0)
        errors_m = []
        for ahead_m, right_m in zip(along_m, across_m, strict=True):
            nearest = np.abs(np.array(self.nozzles.right_m) - right_m).argmin() + 1
            centres_m = [self._get_stripe_m(drive, pulse).mean() for pulse in pulses if pulse.nozzle == nearest]
            errors_m.append(min([1.0, *np.abs(np.array(centres_m) - ahead_m)]))
        hit_pct = 100 * np.mean(compute_weed_hits(field, compute_wet_mask(field, drive, self.nozzles, pulses)))
        return hit_pct, 1000 * np.percentile(errors_m, 95)

    def _add_reading_error(self, length_m):
        return length_m + self.rng.uniform(-READING_ERROR_M, READING_ERROR_M)

    def _save_image(self, name, image):
        cv2.imwrite(str(path := self.directory / f"{name}.png"), image)
        return path

    def _get_hose_order(self):
        """The nozzle that really sprays for each of the file's."""
        return self.hoses[np.argsort(load_config_file(self.path).drivers[0].nozzles)]

    def _get_spots_m(self):
        return np.array(self.nozzles.right_m)[self._get_hose_order()]

    def _simulate_pass(self, field, speed_mps):
        drive, pulses, hose_order = Drive.from_length(field.length_m, [(0, speed_mps)]), [], self._get_hose_order()
        camera = LensCamera(field, drive, self.optics) if self._barrel else FieldCamera(field, drive, self.optics.mount)
        VideoReplay(load_config_file(self.path), [camera], [IdealSpeedSource(drive)]).run(
            [PulseObserver(pulses.append)]
        )
        return drive, [pulse._replace(nozzle=int(hose_order[pulse.nozzle - 1]) + 1) for pulse in pulses]

    def _get_stripe_m(self, drive, pulse):
        lags_s = (np.array([*self.nozzles.open_ms, *self.nozzles.close_ms]) + self.nozzles.flight_ms) / 1000
        return drive.to_field_frame(np.array([pulse.on_s, pulse.off_s]) + lags_s, 0, 0)[0]


def main(seeds):
    for steps, options in STEP_SEQUENCES:
        rows = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as directory:
                rig = MisconfiguredRig(Path(directory), seed, **options)
                before = rig.measure_placement()
                rig.calibrate(*steps)
                table = load_config_file(rig.path).nozzles
                lag_ms = max(abs(table.open_ms[0] - 52), abs(table.close_ms[0] - 38))
                rows.append((*before, *rig.measure_placement(), lag_ms))
        minima, maxima = np.min(rows, axis=0), np.max(rows, axis=0)
        print(
            f"{', '.join(steps)}, {seeds} rigs: before, {minima[0]:.0f} to {maxima[0]:.0f}% hit; "
            f"after, {minima[2]:.0f} to "
            f"{maxima[2]:.0f}% hit and p95 {minima[3]:.1f} to {maxima[3]:.1f} mm; "
            f"lags within {maxima[4]:.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 6)
