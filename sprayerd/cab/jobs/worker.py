"""Runs a slow task in a child process, so that it can never delay a Disarm or the recorder."""

import asyncio
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from sprayerd.errors import SprayerError
from sprayerd.files import get_state_directory


async def run_task(function_name: str, timeout_s: float, *arguments: object) -> Any:
    """Return the result of a function of `worker_tasks`, or raise its SprayerError."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *("-m", "sprayerd.cab.jobs.worker_tasks", str(os.getpid())),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(pickle.dumps((function_name, arguments))), timeout_s)
    except TimeoutError:
        raise SprayerError(f"the task timed out after {timeout_s:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise SprayerError(f"the task failed with exit status {process.returncode}; see the daemon's log")
    if isinstance(result := pickle.loads(output), SprayerError):
        raise result
    return result


@asynccontextmanager
async def create_work_directory() -> AsyncIterator[Path]:
    """It is in the state directory, since a map may be too large for a /tmp that is in memory."""
    directory = await asyncio.to_thread(_create_directory)
    try:
        yield directory
    finally:
        await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)


def _create_directory() -> Path:
    root_directory = get_state_directory().absolute() / "temporary"
    root_directory.mkdir(parents=True, exist_ok=True)
    for path in root_directory.iterdir():  # left by a process that was killed
        if not Path("/proc", path.name.partition("-")[0]).exists():
            shutil.rmtree(path, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=root_directory))
