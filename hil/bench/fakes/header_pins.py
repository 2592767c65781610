"""The daemon's side of hil.bench.header."""

import os
import time
from pathlib import Path


def set_level(pin, level):
    """`level` is 0, 1, or "z" for floating."""
    pipe = os.open(Path(os.environ["BENCH_HEADER"], "levels"), os.O_WRONLY | os.O_NONBLOCK)
    os.write(pipe, f"{time.monotonic():.6f} {pin} {level}\n".encode())
    os.close(pipe)


def is_high(pin, pulled_up):
    return pulled_up and not Path(os.environ["BENCH_HEADER"], f"grounded-{pin}").exists()
