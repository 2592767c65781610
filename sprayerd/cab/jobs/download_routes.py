"""The routes that download a job's report and maps, and the diary."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from sprayerd.cab.jobs.job_service import JobService
from sprayerd.cab.jobs.requests import ID_PATTERN, require_found
from sprayerd.cab.jobs.worker import create_work_directory, run_task
from sprayerd.errors import SprayerError
from sprayerd.jobs.diary import format_diary_csv
from sprayerd.jobs.documents import JobProgress

EXPORT_TIMEOUT_S = 600.0
DOWNLOAD_NAMES = (
    *("report.html", "applied.geojson", "applied.zip", "applied.csv", "applied-isoxml.zip"),
    *("missed.geojson", "weeds.geojson", "weeds.zip"),
)
CONTENT_TYPES = {
    ".html": "text/html",
    ".geojson": "application/geo+json",
    ".zip": "application/zip",
    ".csv": "text/csv",
}
MAX_FILE_STEM_LENGTH = 80

# Takes a section's name, its job IDs and a path. Returns whether it wrote that section's extracts there.
ExtractFetcher = Callable[[str, Collection[str], Path], Awaitable[bool]]


def find_recordings(progress: JobProgress) -> list[Path]:
    """Blocking. A recording that was renamed or continued in a part still has the job's ID in its name."""
    paths = set(map(Path, progress.recording_paths))
    paths |= {
        path for directory in {path.parent for path in paths} for path in directory.glob(f"*-{progress.id}.*mcap")
    }
    return sorted(path for path in paths if path.is_file())


class DownloadRoutes:
    def __init__(
        self, service: JobService, wait_for_recorders: Callable[[], Awaitable[None]], fetch: ExtractFetcher | None
    ) -> None:
        self._service, self._wait_for_recorders, self._fetch_extracts = service, wait_for_recorders, fetch
        self._export_lock = asyncio.Lock()  # an export may need 400 MB of memory

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"/api/jobs/{ID_PATTERN}/download/{{name}}", self._download_job, allow_head=False),
            web.get("/api/diary.csv", self._download_diary),
        ]

    async def _download_diary(self, request: web.Request) -> web.Response:
        entries = [entry for entry in reversed(self._service.list_entries()) if entry["state"] != "planned"]
        return _build_attachment(format_diary_csv(entries), "diary.csv")

    async def _download_job(self, request: web.Request) -> web.Response:
        service, name = self._service, request.match_info["name"]
        job = require_found(service.find_job(request.match_info["id"]), "job")
        require_found(name if name in DOWNLOAD_NAMES else None, f"download; choose one of {', '.join(DOWNLOAD_NAMES)}")
        async with self._export_lock, create_work_directory() as directory:
            await self._wait_for_recorders()
            progress = service.tracker.get_progress(job.id)
            paths = await asyncio.to_thread(find_recordings, progress)
            peer_paths, is_complete = await self._fetch_other_sections(progress, directory)
            if not paths + peer_paths:
                cause = "they were moved or deleted" if progress.recording_paths else "it was not recorded"
                raise SprayerError(f"{job.name} has no recordings: {cause}")
            await run_task(
                "write_download", EXPORT_TIMEOUT_S, paths + peer_paths, directory / name, service.build_entry(job)
            )
            file = await asyncio.to_thread((directory / name).open, "rb")  # the response closes it
        stem = "-".join(re.findall(r"\w+", job.name))[:MAX_FILE_STEM_LENGTH] or "job"
        is_complete &= len(paths) >= len(progress.recording_paths)
        return _build_attachment(file, f"{stem}-{'' if is_complete else 'INCOMPLETE-'}{name}")

    async def _fetch_other_sections(self, progress: JobProgress, directory: Path) -> tuple[list[Path], bool]:
        """Return the archives of their extracts, and whether every section sent one."""
        if not (fetch := self._fetch_extracts):
            return [], True
        names = self._service.peer_names
        paths = [directory / f"section-{index}.zip" for index in range(len(names))]
        job_ids = [{progress.id, *(job_id for peer, job_id in progress.peer_jobs if peer == name)} for name in names]
        results = await asyncio.gather(*map(fetch, names, job_ids, paths, strict=True))
        return [path for path, is_fetched in zip(paths, results, strict=True) if is_fetched], all(results)


def _build_attachment(body: object, filename: str) -> web.Response:
    ascii_name = filename.encode("ascii", "replace").decode().replace("?", "_")
    headers = {
        "Content-Type": CONTENT_TYPES[Path(filename).suffix],
        "Content-Disposition": f"attachment; filename=\"{ascii_name}\"; filename*=UTF-8''{quote(filename)}",
    }
    return web.Response(body=body, headers=headers)
