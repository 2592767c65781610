"""The child process of `worker.run_task`. It takes its parent's process ID. Each task imports what it needs."""

import os
import pickle
import sys
import threading
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from sprayerd.jobs.documents import NamedShape
    from sprayerd.recording.reader import RecordingReader

NICE_INCREMENT = 5  # over the service process. At the lowest priority, a busy detector would starve it
PARENT_POLL_INTERVAL_S = 1.0


def read_shapes(path: Path, role: Literal["boundary", "no_spray"], label: str) -> tuple[list[NamedShape], list[str]]:
    from sprayerd.config.zone_files.reader import read_zone_file
    from sprayerd.jobs.documents import NamedShape

    shapes, notes = read_zone_file(path, role, label)
    return [NamedShape(*shape) for shape in shapes], notes


def write_extracts(paths: Sequence[Path], archive_path: Path) -> None:
    """Write what another section needs of these recordings for its maps and its report."""
    from sprayerd.export.recording_extract import write_extract
    from sprayerd.recording.discovery import open_recordings

    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        for recording in open_recordings(paths):
            write_extract(recording, extract_path := archive_path.with_name("extract.mcap"))
            archive.write(extract_path, recording.path.name)
            extract_path.unlink()


def write_download(paths: Sequence[Path], output_path: Path, diary: dict[str, Any]) -> None:
    """`paths` are recordings, and archives from `write_extracts`. The name of `output_path` selects the content."""
    recordings, name = _open_job(paths), output_path.name
    if name == "report.html":
        from sprayerd.export.report import write_report

        write_report(recordings, output_path, diary)
    else:
        from sprayerd.export.maps import DEFAULT_CELL_M, write_map

        kind = "density" if output_path.stem == "weeds" else output_path.stem.partition("-")[0]
        write_map(recordings, kind, DEFAULT_CELL_M, output_path, output_path, diary)


def _open_job(paths: Sequence[Path]) -> list[RecordingReader]:
    from sprayerd.recording.discovery import open_recordings

    recording_paths = [path for path in paths if path.suffix != ".zip"]
    for archive_path in (path for path in paths if path.suffix == ".zip"):
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(archive_path.with_suffix(""))
        recording_paths += sorted(archive_path.with_suffix("").iterdir())
    return open_recordings(recording_paths)


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_INTERVAL_S)
    os._exit(1)


def main() -> None:
    os.nice(NICE_INCREMENT)
    Path("/proc/self/oom_score_adj").write_text("1000")  # killed before the daemon if memory runs out
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    function_name, arguments = pickle.load(sys.stdin.buffer)
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        result = globals()[function_name](*arguments)
    except (SprayerError, OSError) as error:
        result = SprayerError(str(error))
    pickle.dump(result, output)
    output.flush()


if __name__ == "__main__":
    main()
