"""The liquid monitor against a simulated flow meter: litres, false alarms, and the time to name a blocked tip.

python -m benchmarks.liquid [--seeds N]
"""

import argparse
import math
from typing import NamedTuple

import numpy as np

from sprayerd.core.events import LiquidReading, ValveEdgesFired
from sprayerd.core.faults import Fault, FaultRegistry
from sprayerd.core.liquid_monitor import LiquidMonitor
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Edge

NOMINAL_LPS, OPEN_S, CLOSE_S = 0.4 / 60, 0.012, 0.008
READING_S, MEAN_PULSE_S, METER_TIME_CONSTANT_S, TIP_SIGMA = 0.5, 0.1, 0.1, 0.04


class LiquidResult(NamedTuple):
    litres_ratio: float  # those counted for the ground, over the true ones
    fault_times_s: dict  # when each fault, and each blocked nozzle's index, was first raised


def simulate_liquid(nozzle_count, duty, pulses_per_l, duration_s, seed=0, flow_ratio=1.0, blocked_s=math.inf):
    """Random pulses through tips that differ by 4%, into a meter that lags 0.1 s. Nozzle 1 blocks at `blocked_s`."""
    rng, faults = np.random.default_rng(seed), FaultRegistry()
    monitor = LiquidMonitor(
        [Nozzle(0, 0.25, open_s=OPEN_S, close_s=CLOSE_S, flow_lps=NOMINAL_LPS)] * nozzle_count, faults
    )
    tips_lps = NOMINAL_LPS * flow_ratio * rng.normal(1, TIP_SIGMA, nozzle_count)
    count = round(3 * duration_s * duty / MEAN_PULSE_S) + 50
    gaps_s = 0.02 + rng.exponential(MEAN_PULSE_S * (1 - duty) / duty, (nozzle_count, count))
    widths_s = rng.uniform(0.03, 2 * MEAN_PULSE_S - 0.03, (nozzle_count, count))
    off_s = (gaps_s + widths_s).cumsum(axis=1)
    is_in_run = off_s < duration_s
    nozzles, on_s, off_s = np.nonzero(is_in_run)[0], (off_s - widths_s)[is_in_run], off_s[is_in_run]
    rates_lps = tips_lps[nozzles] * ~((nozzles == 0) & (on_s > blocked_s))

    times_s, steps_lps = np.arange(0, duration_s + 2, 0.001), np.zeros(round(1000 * duration_s) + 2001)
    np.add.at(steps_lps, np.rint(1000 * (on_s + OPEN_S)).astype(int), rates_lps)
    np.add.at(steps_lps, np.rint(1000 * (off_s + CLOSE_S)).astype(int), -rates_lps)
    true_l = steps_lps.cumsum().cumsum() / 1000
    kernel = np.exp(-times_s[:1000] / METER_TIME_CONSTANT_S)
    reading_indices = np.arange(0, len(times_s), round(1000 * READING_S))
    padded_l = np.concatenate([np.zeros(999), true_l])
    pulse_counts = np.floor(
        [padded_l[i : i + 1000] @ kernel[::-1] / kernel.sum() * pulses_per_l for i in reading_indices]
    )

    edges = sorted(
        Edge(at_s, nozzle, on)
        for edge_times_s, on in ((on_s, True), (off_s, False))
        for at_s, nozzle in zip(edge_times_s.tolist(), nozzles.tolist(), strict=True)
    )
    bounds = np.searchsorted([edge.at_s for edge in edges], times_s[reading_indices])
    counted_l, fault_times_s = 0.0, {}
    for index, pulse_count in enumerate(np.diff(pulse_counts).tolist()):
        end_s, batch = (index + 1) * READING_S, tuple(edges[bounds[index] : bounds[index + 1]])
        is_counted = (off_s > end_s - READING_S) & (off_s <= end_s) & ~np.isin(nozzles, list(monitor.dry_nozzles))
        counted_l += monitor.flow_scale * NOMINAL_LPS * (off_s - on_s + CLOSE_S - OPEN_S)[is_counted].sum()
        monitor.record_edges(ValveEdgesFired(end_s, batch, ()))
        monitor.add_reading(
            LiquidReading(end_s, end_s - READING_S, end_s, pulse_count / pulses_per_l, 1 / pulses_per_l)
        )
        monitor.process_readings(end_s + 0.2, is_armed=True)
        blocked = [nozzle for nozzle, fault in monitor.dry_nozzles.items() if fault is Fault.NOZZLE_BLOCKED]
        fault_times_s = dict.fromkeys([*(active.fault for active in faults.active), *blocked], end_s) | fault_times_s
    return LiquidResult(counted_l / true_l[-1], fault_times_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print("| Nozzles | Valves open | Pulses a litre | Worst error of litres | False alarms | Blocked tip named after |")
    print("|---" * 6 + "|")
    for rig in ((8, 0.05, 450), (8, 0.3, 450), (48, 0.05, 450), (48, 0.05, 2000), (48, 0.3, 450)):
        worn = [simulate_liquid(*rig, 600, seed, flow_ratio=1.1) for seed in seeds]
        blocked = [simulate_liquid(*rig, 900, seed, blocked_s=120) for seed in seeds]
        false_count = sum(bool(run.fault_times_s) for run in worn) + sum(
            bool(run.fault_times_s.keys() - {0, Fault.NOZZLE_BLOCKED, Fault.FLOW_MISMATCH}) for run in blocked
        )
        delays_s = [run.fault_times_s.get(0, math.inf) - 120 for run in blocked]
        cells = (
            f"{rig[0]} | {rig[1]:.0%} | {rig[2]} | {max(abs(run.litres_ratio - 1) for run in worn + blocked):.1%}",
            f"{false_count} of {2 * len(seeds)} runs | {min(delays_s):.0f} to {max(delays_s):.0f} s",
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
