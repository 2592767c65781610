"""Closes the valves when the process that owned them cannot."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from sprayerd.config.valves import ValvesConfig
from sprayerd.daemon.valve_process.isolated_driver import isolate_config
from sprayerd.errors import SprayerError
from sprayerd.valves.factory import open_driver

EXIT_TIMEOUT_S = 1.0
EXIT_POLL_INTERVAL_S = 0.001


def kill_process(pid: int) -> None:
    """Send SIGKILL and wait until the process has closed its devices."""
    deadline_s = time.monotonic() + EXIT_TIMEOUT_S
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.kill()
        # A stopped parent never reaps its child, and the descriptors stay open until the last thread exits.
        while (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1) and time.monotonic() < deadline_s:
            time.sleep(EXIT_POLL_INTERVAL_S)


def has_opposite_polarity(first: ValvesConfig, second: ValvesConfig) -> bool:
    """Return True if the two share a device, and the off level of one would open the valves of the other."""
    polarities = {getattr(driver, "active_low", None) for driver in (first, second)}
    return polarities == {True, False} and not set(first.get_lock_names()).isdisjoint(second.get_lock_names())


def close_valves(drivers: Sequence[ValvesConfig]) -> dict[int, str]:
    """Close in parallel, so that a slow or missing device delays no other. Return error messages by driver index."""
    with ThreadPoolExecutor(len(drivers) or 1) as pool:
        return {
            index: error_message
            for index, error_message in enumerate(pool.map(_close_driver, drivers))
            if error_message
        }


def _close_driver(config: ValvesConfig) -> str | None:
    try:
        open_driver(isolate_config(config), len(config.nozzles or ())).close()
    except SprayerError as error:
        return str(error)
    except Exception as error:  # one driver's failure must not hide the others' results
        return f'the "{config.driver}" valve driver failed: {error!r}'
    return None
