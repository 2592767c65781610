"""The whole speed table, peers included. It needs the environment that `detectors_peers` describes.

python -m benchmarks.headline DATA/val
"""

import subprocess
import sys

# A process each, so that one's threads and memory cannot slow the next.
for benchmark in (["detectors_peers", sys.argv[1]], ["planner"], ["live"]):
    subprocess.run([sys.executable, "-m", f"benchmarks.{benchmark[0]}", *benchmark[1:]], check=True)
