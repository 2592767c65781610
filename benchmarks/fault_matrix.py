"""The time to close for each fault and driver: the worst of several runs, in milliseconds.

python -m benchmarks.fault_matrix [--runs N] [--spread] [--only TEXT] [--driver NAME] [--port PORT]
"""

import argparse
import math
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.edge_timing import run_sleeper
from hil.bench import faults
from hil.bench.boards import build_simulator
from hil.bench.devices import DRIVERS, create_device

TARGET_S = 0.1  # beyond the row's stated timeout


def measure(row, driver, runs, board_options):
    """Return the table's cell, and whether it met the target."""
    results = []
    for _ in range(runs):
        options = board_options if driver == "board" else {}
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,  # the service process may still write
            create_device(driver, Path(name), faults.VALVE_COUNT, **options) as valves,
        ):
            results.append(row.run(Path(name), valves))
    if results[0].closed_s is None:
        gaps = sum(result.interruption_count for result in results)
        return f"{gaps} gaps" if gaps else "no gap", not gaps
    worst = max(results)
    cell = f"{1000 * worst.closed_s:.0f}"
    return (
        (f"{cell} ({worst.intervention})", True)
        if worst.intervention
        else (cell, worst.closed_s <= row.timeout_s + TARGET_S)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--spread", action="store_true", help="divide each row's runs between its drivers")
    parser.add_argument("--only", default="", help="rows whose names hold this")
    parser.add_argument("--driver", action="append", choices=DRIVERS)
    parser.add_argument("--port", help="a real valve board; its outputs will switch")
    arguments = parser.parse_args()
    drivers = ["board"] if arguments.port else arguments.driver or DRIVERS
    has_failure = False
    with tempfile.TemporaryDirectory() as directory:
        board_options = (
            {"port": arguments.port} if arguments.port else {"simulator_directory": build_simulator(Path(directory))}
        )
        print("| Fault | Timeout |", *(f"`{driver}` |" for driver in drivers), "Worst of a bare sleeper |")
        print("|---" * (3 + len(drivers)) + "|")
        for row in (row for row in faults.ROWS if arguments.only.lower() in row.name.lower()):
            driver_count = len(set(drivers) & set(row.drivers)) if arguments.spread else 1
            cells, runs = [], math.ceil(arguments.runs / max(driver_count, 1))
            with run_sleeper() as sleeper_rows:
                for driver in drivers:
                    try:
                        cell, is_target_met = (
                            measure(row, driver, runs, board_options) if driver in row.drivers else ("", True)
                        )
                    except faults.ScenarioUnavailableError:
                        cell, is_target_met = "not run", True
                    except AssertionError:
                        traceback.print_exc()
                        cell, is_target_met = "failed", False
                    cells.append(cell if is_target_met else f"**{cell}**")
                    has_failure |= not is_target_met
            cells.append(f"{1000 * max((error_s for _, error_s in sleeper_rows), default=math.nan):.0f}")
            print(f"| {row.name} | {1000 * row.timeout_s:.0f} |", *(f"{cell} |" for cell in cells), flush=True)
    sys.exit("the cells in bold missed their target" if has_failure else 0)


if __name__ == "__main__":
    main()
