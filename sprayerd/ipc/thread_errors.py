"""The `threading.excepthook` of the valve process and the service process."""

import os
import threading


def exit_on_thread_error(arguments: threading.ExceptHookArgs) -> None:
    """Print the traceback and exit, so that the main process reports the fault and starts a new child process."""
    try:
        threading.__excepthook__(arguments)
    finally:
        os._exit(1)
