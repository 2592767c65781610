"""The thread that reads one speed source."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from sprayerd.core.events import Event, FaultChange, Sections, SpeedSample
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.speed.source import SpeedSource

RECONNECT_INTERVAL_S = 0.5
FIRST_READING_TIMEOUT_S = 3.0  # from opening the source
MAX_READINGS_PER_S = 500  # a higher rate would overload the main loop
NO_READINGS_MESSAGE = "it sends no speed"
RATE_LIMIT_MESSAGE = f"it sends over {MAX_READINGS_PER_S} readings a second"


def run_speed_reader(
    priority: int, source: SpeedSource, start_s: float, post_event: Callable[[Event], None], stop_event: threading.Event
) -> None:
    """Post the readings of `source`. Raise SPEED_SOURCE_DOWN if it fails or times out, even if a fallback is active."""
    error_message = ""
    times_s: deque[float] = deque([-math.inf], maxlen=MAX_READINGS_PER_S)

    def report_error(new_message: str) -> None:
        nonlocal error_message
        if new_message != error_message:
            if error_message:
                post_event(FaultChange(time.monotonic(), Fault.SPEED_SOURCE_DOWN, False, priority))
            if new_message:
                post_event(FaultChange(time.monotonic(), Fault.SPEED_SOURCE_DOWN, True, priority, new_message))
        error_message = new_message

    while not stop_event.is_set():
        deadline_s = time.monotonic() + FIRST_READING_TIMEOUT_S
        try:
            for reading in source.generate_readings(start_s):
                if stop_event.wait(reading.at_s - time.monotonic() if reading and source.is_recorded else 0):
                    return
                if reading and not source.is_recorded:
                    times_s.append(reading.at_s)
                    if reading.at_s - times_s[0] < 1 and not isinstance(reading, Sections):
                        report_error(RATE_LIMIT_MESSAGE)
                        continue
                if isinstance(reading, SpeedSample):
                    deadline_s = reading.at_s + reading.timeout_s
                    report_error("")
                elif not source.is_recorded and time.monotonic() > deadline_s:
                    report_error(NO_READINGS_MESSAGE)
                if reading:
                    post_event(reading)
            if source.is_recorded:
                return
        except SprayerError as error:
            report_error(str(error))
        stop_event.wait(RECONNECT_INTERVAL_S)
