"""The service process's entry point. It takes two socket descriptors, and exits when the daemon closes them."""

import os
import signal
import socket
import sys
import threading
import traceback

from sprayerd.ipc.thread_errors import exit_on_thread_error

# A third of a busy detector thread's CPU weight. A lower priority could delay a Disarm.
NICE_INCREMENT = 5


def main() -> None:
    # Signals sent to the daemon's process group must not truncate the recording. setsid would also create a new
    # scheduler autogroup, in which the nice value has no effect.
    os.setpgid(0, 0)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTTOU):
        signal.signal(signal_number, signal.SIG_IGN)
    os.nice(NICE_INCREMENT)
    threading.excepthook = exit_on_thread_error

    # Imported after os.nice, so that the imports also run at low priority.
    import asyncio

    from sprayerd.service.event_loop import run_service

    try:
        asyncio.new_event_loop().run_until_complete(
            run_service(*(socket.socket(fileno=int(fd)) for fd in sys.argv[1:]))
        )
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # a thread may be blocked on disk I/O, so do not join it


if __name__ == "__main__":
    main()
