"""Resolves the path arguments of `export` and `report` to recordings."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sprayerd.errors import SprayerError
from sprayerd.recording import paths as recording_paths
from sprayerd.recording.messages import BoomJobRecord, RunStartRecord
from sprayerd.recording.reader import MissingHeaderError, RecordingReader

MAX_RECORDINGS = 1000
# Sections that share no boom job ID belong to one job if they started within this time of each other.
MAX_SECTION_START_OFFSET_S = 3600.0


def open_recordings(paths: Sequence[Path], on_note: Callable[[str], object] = lambda _: None) -> list[RecordingReader]:
    """Return one recording for each run of each section, however many of its parts or copies `paths` names.

    A directory selects its newest job, with all its sections; `on_note` is called if it contains other jobs.
    """
    if len(paths) > MAX_RECORDINGS:
        raise SprayerError(f"at most {MAX_RECORDINGS} recordings can be opened at a time, got {len(paths)}")
    file_paths: list[Path] = []
    warnings: list[str] = []
    for path in paths or [recording_paths.get_jobs_directory()]:
        file_paths += _list_newest_job(path, warnings, on_note) if path.is_dir() or not paths else [path]
    recordings = _group_parts(file_paths, warnings)
    if other_runs := _list_other_runs(recordings):
        recordings += _group_parts(other_runs, warnings)
        recordings.sort(key=lambda recording: recording.job.run_index)
    recordings[0].open_warnings += warnings
    return recordings


def _list_other_runs(recordings: Sequence[RecordingReader]) -> list[Path]:
    """An interrupted job has one recording per run. Return the sibling files of the runs not in `recordings`."""
    run_keys = {(job.job_id, job.section, job.run_index) for job in (run.job for run in recordings) if job.job_id}
    job_ids, paths = {job_id for job_id, *_ in run_keys}, []
    for directory in {recording.path.parent for recording in recordings if recording.job.job_id}:
        for path in sorted(directory.glob("*.mcap", case_sensitive=False)):
            with suppress(OSError, SprayerError):
                job = RecordingReader(path).job
                if job.job_id in job_ids and (job.job_id, job.section, job.run_index) not in run_keys:
                    paths.append(path)
    return paths


def _group_parts(paths: Iterable[Path], warnings: list[str]) -> list[RecordingReader]:
    groups: dict[tuple[RunStartRecord, str], list[Path]] = {}
    errors: dict[Path, MissingHeaderError] = {}
    for path in {path.resolve(): path for path in paths}.values():
        try:
            recording = RecordingReader(path)
            groups.setdefault((recording.run_start, recording.job.section), []).append(path)
        except MissingHeaderError as error:
            errors[path] = error
    if not groups:
        raise next(iter(errors.values()))
    for path, header_error in errors.items():  # a part with no readable header is matched by file name
        name = recording_paths.parse_part_path(path)[0].name
        matches = [group for group in groups.values() if recording_paths.parse_part_path(group[0])[0].name == name]
        if len(matches) == 1 and path.name not in [part.name for part in matches[0]]:
            matches[0].append(path)
        else:
            warnings.append(f"{header_error}; it is left out")
    return [RecordingReader(*group) for group in groups.values()]


def _list_newest_job(directory: Path, warnings: list[str], on_note: Callable[[str], object]) -> list[Path]:
    """Return the files of the newest job in `directory`, and append a warning for each file that is skipped."""
    paths = sorted(path for path in directory.glob("*.mcap", case_sensitive=False) if path.is_file())
    if not paths:
        raise SprayerError(f"there are no recordings in {directory}; name one")
    readable: dict[Path, RecordingReader] = {}
    errors: dict[Path, SprayerError] = {}
    for path in paths:
        try:
            readable[path] = RecordingReader(path)
        except SprayerError as error:
            errors[path] = error
    if not readable:
        raise errors[paths[-1]]
    # Copying a file changes its modification time, so jobs are ordered by their recorded start.
    by_start_time = sorted(readable.values(), key=lambda recording: recording.run_start.start_unix_s)
    newest = by_start_time[-1]
    newest_by_section = {recording.job.section: recording for recording in by_start_time}
    selected = [newest]
    if len(newest_by_section) > 1 and newest.job.section:
        runs = [run for run in by_start_time if run is newest or run.job.job_id == newest.job.job_id != ""]
        job_ids = {job_id for run in runs for job_id in _read_job_ids(run)}
        for section, recording in newest_by_section.items():
            if not section or recording is newest:
                continue
            start_offset_s = newest.run_start.start_unix_s - recording.run_start.start_unix_s
            section_job_ids = _read_job_ids(recording)
            if (
                job_ids & section_job_ids
                if job_ids and section_job_ids
                else start_offset_s <= MAX_SECTION_START_OFFSET_S
            ):
                selected.append(recording)
            else:
                warnings.append(f"section {section} is left out: its newest, {recording.path.name}, is of another job")
    selected_job_ids = {run.job.job_id for run in selected} - {""}
    selected += [recording for recording in by_start_time if recording.job.job_id in selected_job_ids]
    keys = {(recording.run_start, recording.job.section) for recording in selected}
    selected_paths = [
        path for path, recording in readable.items() if (recording.run_start, recording.job.section) in keys
    ]
    oldest_mtime_s = min(path.stat().st_mtime for path in selected_paths)
    warnings += [f"{error}; it is left out" for path, error in errors.items() if path.stat().st_mtime >= oldest_mtime_s]
    if other_count := len(paths) - len(selected_paths):
        on_note(
            f"only the newest job in {directory} is read, {newest.path.name}, and not its {other_count} other files"
        )
    return selected_paths


def _read_job_ids(recording: RecordingReader) -> set[str]:
    return {record.job_id for record in recording.read_messages(BoomJobRecord)}
