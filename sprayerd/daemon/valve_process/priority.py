"""Real-time priority for the calling thread, and locked memory for its process."""

import ctypes
import os

# Both are below the kernel's IRQ threads (priority 50), which USB and serial depend on.
VALVE_PRIORITY = 40
CORE_PRIORITY = 20
MCL_CURRENT, MCL_ONFAULT = 1, 4


def enable_realtime(priority: int, *, inherited: bool) -> bool:
    """Return False if permission is denied. With `inherited`, threads started later get the same priority."""
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO | (0 if inherited else os.SCHED_RESET_ON_FORK), os.sched_param(priority))
    except PermissionError:
        return False
    return True


def disable_realtime() -> None:
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))


def lock_memory() -> None:
    """Keep this process's pages resident, where permitted: an evicted page of code is read back from the disk."""
    ctypes.CDLL(None).mlockall(MCL_CURRENT | MCL_ONFAULT)
