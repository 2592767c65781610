"""A progress bar on a dedicated thread, so that the daemon never blocks on the terminal."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


@contextmanager
def show_drive_progress(length_m: float) -> Iterator[Callable[[float, float, int], None]]:
    """Yield a callback that takes `travel_m`, `speed_kmh` and `pulse_count`."""
    console, stop_event, latest = Console(stderr=True, highlight=False), threading.Event(), [(0.0, 0.0, 0)]

    def render_progress() -> None:
        with Progress(BarColumn(), TextColumn("{task.description}"), console=console, transient=True) as bar:
            task = bar.add_task("starting", total=length_m)
            while not stop_event.wait(0.1 if console.is_terminal else 2):
                travel_m, speed_kmh, pulse_count = latest[0]
                text = f"{travel_m:5.1f} m  {speed_kmh:4.1f} km/h  {pulse_count:4d} pulses"
                bar.update(task, completed=travel_m, description=text)
                if not console.is_terminal:
                    console.print(text)

    thread = threading.Thread(target=render_progress, name="progress", daemon=True)
    thread.start()
    try:
        yield lambda travel_m, speed_kmh, pulse_count: latest.__setitem__(0, (travel_m, speed_kmh, pulse_count))
    finally:
        stop_event.set()
        thread.join()
