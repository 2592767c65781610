"""Three daemons on one Mosquitto, with TLS: the worst time from each event to its effect, in milliseconds.

python -m benchmarks.cab_boom [--runs N]
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from hil.bench.cab import ClusterHarness, wait_until

TARGET_S = 1.0


def wait_for_closure_s(sections):
    """When the last of their valves closed."""
    for section in sections:
        section.valves.wait_closed()
    return max(section.valves.changes[-1].at_s for section in sections)


def wait_for_display_s(condition):
    wait_until(condition, "the page's state to show it")
    return time.monotonic()


def measure_round(cluster):
    left, centre, right = cluster.sections
    broker = cluster.broker

    def arm_cluster():
        cluster.wait_until_connected()
        cluster.arm(origin=left)
        time.sleep(random.uniform(0.3, 0.4))  # any moment between two reports
        return time.monotonic()

    start_s = arm_cluster()
    right.post_command("disarm")
    yield "Disarm on a page: every valve closed", wait_for_closure_s(cluster.sections) - start_s

    for name, signal_number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        start_s = arm_cluster()
        broker.process.send_signal(signal_number)
        yield f"Broker {name}: every valve closed", wait_for_closure_s(cluster.sections) - start_s
        broker.start() if signal_number == signal.SIGKILL else broker.process.send_signal(signal.SIGCONT)

        for target in (right, left):
            pids = [target.send_command("status")[key] for key in ("pid", "service_pid")]
            start_s = arm_cluster()
            for pid in pids:
                os.kill(pid, signal_number)
            if target is left:
                yield (
                    f"The section that armed the boom {name}: every valve closed",
                    wait_for_closure_s(cluster.sections) - start_s,
                )
            else:
                yield (
                    f"Another section {name}: shown as lost",
                    wait_for_display_s(lambda: "lost" in left.get_section_states()) - start_s,
                )
                assert left.valves.open_valves and centre.valves.open_valves
            if signal_number == signal.SIGKILL:
                target.process.wait()
                target.start()
            else:
                for pid in pids:
                    os.kill(pid, signal.SIGCONT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, times_s = parser.parse_args().runs, defaultdict(list)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        ClusterHarness(Path(directory)) as cluster,
    ):
        for _ in range(runs):
            for name, time_s in measure_round(cluster):
                times_s[name].append(time_s)
    for name, samples_s in times_s.items():
        print(f"| {name} | {1000 * max(samples_s):.0f} |")
    sys.exit(max(map(max, times_s.values())) > TARGET_S)


if __name__ == "__main__":
    main()
