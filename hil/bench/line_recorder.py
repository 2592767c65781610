"""`python -m hil.bench.line_recorder run CONFIG`: the daemon, with a recorder that writes a line for each item.

It blocks while a file named `blocked` is beside the configuration, and fails while one named `broken` is.
A file named `deadlocked` stops every thread of the service process.
"""

import ctypes
import sys
import time
from functools import partial
from pathlib import Path

from sprayerd.ipc.service_messages import EventGap, StepResult


class LineRecorder:
    frame_interval_s = 0.0

    def __init__(self, directory, run):
        self.notices, self._directory = {}, directory
        self._file = (directory / f"recorded-{run.restart_count}").open("a")

    def write(self, item):
        while (self._directory / "blocked").exists():
            time.sleep(0.01)
        if (self._directory / "deadlocked").exists():
            (self._directory / "deadlocked").unlink()
            ctypes.PyDLL(None).pause()  # holds the GIL
        if (self._directory / "broken").exists():
            raise OSError("the disk is full")
        type_name = type(item.event if isinstance(item, StepResult) else item).__name__
        print(type_name, item.at_s, item.start_s if isinstance(item, EventGap) else "", file=self._file)

    def write_frame(self, frame):
        print("Frame", frame.exposure_s, file=self._file)

    def flush(self):
        self._file.flush()

    def close(self):
        print("Closed", time.monotonic(), file=self._file)
        self._file.close()


def main(path):
    import signal

    from hil.bench.line_recorder import LineRecorder  # by a name that the service process can import
    from sprayerd.config.file import load_config_file
    from sprayerd.daemon.main_loop import Daemon
    from sprayerd.pipeline.log_writer import LogWriter
    from sprayerd.pipeline.observer import Observer

    class EventLogger(Observer):
        def on_step(self, event, controller):
            if type(event).__name__ != "Tick":
                print(type(event).__name__, event.at_s, file=event_file)

    with path.with_name("processed-events").open("w", buffering=1) as event_file:
        daemon = Daemon(
            load_config_file(path), LogWriter(), [EventLogger()], open_recorder=partial(LineRecorder, path.parent)
        )
        signal.signal(signal.SIGTERM, lambda *_: setattr(daemon, "is_stopping", True))
        daemon.run(arm=True)


if __name__ == "__main__":
    main(Path(sys.argv[2]))
