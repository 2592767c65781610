"""The child process of `LearningHost`. It takes a directory, a socket path and the images' metres per pixel."""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from sprayerd.errors import SprayerError
from sprayerd.ipc.thread_errors import exit_on_thread_error

LOWEST_PRIORITY = 19


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


async def _serve_session(directory: Path, socket_path: str, m_per_px: float) -> None:
    from sprayerd.cab.tap_page import list_tap_routes
    from sprayerd.learning.field_images import ImageScale
    from sprayerd.learning.learner import LearningOptions
    from sprayerd.learning.session import TapSession

    options = LearningOptions(directory / "photos", directory / "model.onnx", ImageScale(m_per_px))
    session, application = TapSession(options, lambda result: None), web.Application()
    application.add_routes(list_tap_routes(session))
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.UnixSite(runner, socket_path).start()
    with suppress(SprayerError):  # the page shows it
        await asyncio.to_thread(session.analyse_images)
    await asyncio.Event().wait()


if __name__ == "__main__":
    os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
    Path("/proc/self/oom_score_adj").write_text("1000")  # killed before the daemon if memory runs out
    threading.excepthook = exit_on_thread_error
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    asyncio.run(_serve_session(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
