"""Offsets Python's wall clock by the seconds in the file that BENCH_CLOCK names. hil.systemd_guest sets a real one."""

import os
import time
from pathlib import Path

if shift_file := os.environ.get("BENCH_CLOCK"):
    time.time_ns = lambda: time.clock_gettime_ns(time.CLOCK_REALTIME) + int(Path(shift_file).read_text()) * 10**9
    time.time = lambda: time.time_ns() / 1e9
