"""Two overlapping passes in broadcast mode, and the number of doses that each point receives."""

import dataclasses

import numpy as np
import shapely

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.simulation.drive import Drive

SPEED_MPS, PASS_M, BOOM_M = 3.0, 21.0, 6.0


class NoisyJob(SimulatedJob):
    """Its receiver reports its standard deviation."""

    def _generate_fixes(self):
        accuracy_m = self.fix_noise_m * np.sqrt(2)
        return (dataclasses.replace(fix, accuracy_m=accuracy_m) for fix in super()._generate_fixes())


def build_return_drive(overlap_m, pass_m=PASS_M):
    """Out along the field, and back after a U-turn to the right."""
    radius_m = (BOOM_M - overlap_m) / 2
    start_s, turn_s, rate_dps = pass_m / SPEED_MPS, np.pi * radius_m / SPEED_MPS, np.degrees(SPEED_MPS / radius_m)
    end_s = start_s + turn_s
    yaw_rates_dps = [(start_s - 0.05, 0), (start_s + 0.05, rate_dps), (end_s - 0.05, rate_dps), (end_s + 0.05, 0)]
    return Drive([(0, SPEED_MPS)], end_s + start_s, yaw_rates_dps)


def build_overlap_job(overlap_m=2.0, pass_m=PASS_M, tables=None, **options):
    tables = {"spray": {"mode": "broadcast"}, "gnss": {"ahead_m": 1.5}} | (tables or {})
    values = build_boom_tables(24, BOOM_M / 24, **tables)
    return NoisyJob(build_return_drive(overlap_m, pass_m), values, **{"measures_turn": True} | options)


def count_doses(job, points):
    """`points` are metres ahead plus 1j times metres right."""
    quads = []
    for pulse in job.pulses:
        band = job.compute_wetted_band(pulse, 2 + round(10 * (pulse.off_s - pulse.on_s)))
        corners = np.stack([band[:-1, 0], band[:-1, 1], band[1:, 1], band[1:, 0]], axis=1)
        quads.append(shapely.polygons(np.stack([corners.real, corners.imag], axis=-1)))
    tree = shapely.STRtree(shapely.convex_hull(np.concatenate(quads)))
    point_indices = tree.query(shapely.points(points.real, points.imag), "intersects")[0]
    return np.bincount(point_indices, minlength=len(points))


def generate_random_points(ahead_m, right_m, count=2000):
    rng = np.random.default_rng(0)
    return rng.uniform(*ahead_m, count) + 1j * rng.uniform(*right_m, count)
