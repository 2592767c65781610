"""How far edges land from plan at the simulated valve board's pins.

python -m benchmarks.board_edges [SECONDS]
"""

import gc
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from hil.bench.boards import SimulatedBoard, build_simulator
from sprayerd.core.scheduling.plan import Edge
from sprayerd.testing import DriverHarness

VALVE_COUNT = 32
PERIOD_S = 0.1


def measure_errors_ms(simulator_directory, duration_s, clock_error, is_simultaneous):
    """From the moment that the driver is ready, so the clock's first fits count too."""
    rng = random.Random(0)
    pulses = [
        (0.0, 0.04) if is_simultaneous else (rng.uniform(0, 0.1), rng.uniform(0.01, 0.09)) for _ in range(VALVE_COUNT)
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        SimulatedBoard(Path(directory), VALVE_COUNT, simulator_directory, clock_error=clock_error) as board,
    ):
        harness = DriverHarness(board.table, VALVE_COUNT)
        harness.run_until_ready()
        start_s = time.monotonic() + 0.05
        plan = [
            Edge(start_s + number * PERIOD_S + phase_s + length_s * (not on), valve, on)
            for valve, (phase_s, length_s) in enumerate(pulses)
            for number in range(round(duration_s / PERIOD_S))
            for on in (True, False)
        ]
        harness.schedule_edges(plan)
        while time.monotonic() < start_s + duration_s + 2 * PERIOD_S:
            harness.step()
        harness.close()
    assert not harness.error_messages, harness.error_messages[0]
    observed = sorted(board.changes, key=lambda change: change.valve)
    assert [change[1:] for change in observed] == [edge[1:] for edge in plan]
    return 1000 * np.abs([change.at_s - edge.at_s for change, edge in zip(observed, plan, strict=True)])


def main(duration_s=10.0):
    with tempfile.TemporaryDirectory() as directory:
        simulator_directory = build_simulator(Path(directory))
        gc.disable()
        try:
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
        except PermissionError:
            print("no real-time priority: expect worse figures", file=sys.stderr)
        print("| Pulses | Board's clock | Edges | p50, ms | p99, ms | Worst, ms |\n|---|---|---|---|---|---|")
        for is_simultaneous in (False, True):
            for clock_error in (0.005, -0.005):
                errors = measure_errors_ms(simulator_directory, duration_s, clock_error, is_simultaneous)
                metrics = " | ".join(f"{ms:.2f}" for ms in np.percentile(errors, [50, 99, 100]))
                print(
                    f"| {'All at once' if is_simultaneous else 'Staggered'} "
                    f"| {clock_error:+.1%} | {len(errors)} | {metrics} |"
                )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
