"""Valve edges of 320 nozzles beside a busy detector, against a bare real-time sleeper in the same run.

python -m benchmarks.edge_timing [--runs N] [--seconds S]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.live import SPRAYERD, read_edge_errors_ms, write_rig
from sprayerd.daemon.valve_process.priority import VALVE_PRIORITY

TOLERANCE_MS, MIN_PASSING_FRACTION = 0.1, 0.9
MIN_EDGE_COUNT = 1000  # fewer mean that other work has starved the detector
# One level above the valve process, so that it measures the machine and never waits for the daemon.
SLEEPER = f"""
import gc, json, os, random, select, sys, time
gc.disable()
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param({VALVE_PRIORITY + 1}))
rows, due_s = [], time.monotonic()
while True:
    due_s += random.uniform(0.002, 0.008)
    if select.select([sys.stdin], [], [], max(0, due_s - time.monotonic()))[0]:
        break
    rows.append((due_s, time.monotonic() - due_s))
print(json.dumps(rows))
"""


@contextmanager
def run_sleeper():
    """Yield a list, which afterwards has the sleeper's due times and errors, in seconds."""
    rows = []
    with subprocess.Popen([sys.executable, "-c", SLEEPER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sleeper:
        yield rows
        rows += json.loads(sleeper.communicate()[0] or "[]")


def measure_run(path):
    """Return the edges' errors, the sleeper's over the same time, and the daemon's totals."""
    trace_path = path.with_name("trace.csv")
    trace_path.unlink(missing_ok=True)
    environment = os.environ | {"XDG_STATE_HOME": tempfile.mkdtemp(dir=path.parent)}
    with run_sleeper() as sleeper_rows:
        daemon = subprocess.run([*SPRAYERD, "run", path, "--arm", "--json"], capture_output=True, env=environment)
    if daemon.returncode or not sleeper_rows:
        sys.exit(f"the run failed; it needs real-time priority\n{daemon.stderr.decode()[-500:]}")
    due_s, errors_s = np.array(sleeper_rows).T
    trace = np.loadtxt(trace_path, delimiter=",")
    on_times_s = trace[trace[:, 2] == 1, 0]
    if not len(on_times_s):
        sys.exit("nothing was sprayed: other work has starved the detector")
    is_in_run = (due_s > on_times_s.min()) & (due_s < on_times_s.max())
    return read_edge_errors_ms(path), 1000 * errors_s[is_in_run], json.loads(daemon.stdout)["totals"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--directory", default="/dev/shm", help="for the trace, which the valve process writes")
    arguments = parser.parse_args()
    passing_count = 0
    print(
        "| Edges | Their p50, p99 and worst, ms | The sleeper's | Frames dropped | Lease lapses |",
        "|---" * 5 + "|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        # Two cameras offer 240 frames a second in all, so that the detector is never idle.
        path = write_rig(Path(directory), 2, 7.2, arguments.seconds, "drawn", None, 160, every_nth_frame=1, fps=120)
        for _ in range(arguments.runs):
            *errors_ms, totals = measure_run(path)
            edges_ms, sleeper_ms = (np.percentile(series_ms, [50, 99, 100]) for series_ms in errors_ms)
            passing_count += edges_ms[1] <= sleeper_ms[1] + TOLERANCE_MS and len(errors_ms[0]) >= MIN_EDGE_COUNT
            cells = (", ".join(f"{value:.2f}" for value in percentiles_ms) for percentiles_ms in (edges_ms, sleeper_ms))
            print(
                "",
                len(errors_ms[0]),
                *cells,
                totals["frames_dropped"],
                totals["lease_lapses"],
                "",
                sep=" | ",
                flush=True,
            )
    print(f"{passing_count} of {arguments.runs} runs are within {TOLERANCE_MS} ms of the sleeper at p99")
    sys.exit(int(passing_count < MIN_PASSING_FRACTION * arguments.runs))


if __name__ == "__main__":
    main()
