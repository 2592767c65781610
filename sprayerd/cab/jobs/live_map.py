"""Paints swaths into the map store on a thread, and reports the changed tile bounds to viewers."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sprayerd.core.overlap.swath import TILE_PX, ZOOM, Swath, to_longitude_latitude
from sprayerd.errors import SprayerError
from sprayerd.jobs.map_store import COLOURS, MIN_ZOOM, MapStore, TileBounds

COMMIT_INTERVAL_S = 0.4
OVERVIEW_INTERVAL_S = 15.0  # bounds the overview computation when the map is opened
MAX_PENDING_COUNT = 20_000  # swaths of each job, while the disk fails
MAX_BATCH_COUNT = 200
MAX_CHANGE_COUNT = 300


class LiveMap:
    def __init__(self) -> None:
        self.error_message = ""
        self._store, self._executor = MapStore(), ThreadPoolExecutor(1, "map")
        self._pending: dict[str, deque[Swath]] = defaultdict(lambda: deque(maxlen=MAX_PENDING_COUNT))
        self._stale_job_ids: set[str] = set()
        # It starts from the clock, so that a revision from before a restart is not mistaken for a recent one.
        self._revision = time.monotonic_ns() // 1_000_000
        self._changes: deque[tuple[int, str, TileBounds]] = deque(maxlen=MAX_CHANGE_COUNT)
        self._bounds: dict[str, TileBounds | None] = {}
        self._flush_lock = asyncio.Lock()

    def add_swaths(self, job_id: str, swaths: Iterable[Swath]) -> None:
        self._pending[job_id].extend(swaths)

    async def render_tile(self, job_id: str, zoom: int, x: int, y: int) -> bytes | None:
        has_tiles = await self._get_bounds(job_id) is not None
        return await self._run_on_thread(self._store.render_tile, job_id, zoom, x, y) if has_tiles else None

    async def get_summary(self, job_id: str, since_revision: int) -> dict[str, Any]:
        changed = bounds = await self._get_bounds(job_id)
        if self._revision - len(self._changes) <= since_revision <= self._revision:
            changed = _merge_bounds(
                [change[2] for change in self._changes if change[0] > since_revision and change[1] == job_id]
            )
        return {
            "job_id": job_id,
            "revision": self._revision,
            "bounds": _to_degrees(bounds),
            "changed": _to_degrees(changed),
            "min_zoom": MIN_ZOOM,
            "max_zoom": ZOOM,
            "legend": [{"class": name, "colour": COLOURS[name]} for name in reversed(COLOURS)],
        }

    async def run(self) -> None:
        overview_due_s = 0.0
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await asyncio.shield(self.flush())
            if self._stale_job_ids and not self.error_message and time.monotonic() >= overview_due_s:
                overview_due_s = time.monotonic() + OVERVIEW_INTERVAL_S
                try:
                    await self._run_on_thread(self._store.refresh_overviews, self._stale_job_ids.pop())
                except SprayerError as error:
                    self.error_message = str(error)

    async def flush(self) -> None:
        async with self._flush_lock:
            try:
                for job_id, pending in list(self._pending.items()):
                    for _ in range(0, len(pending), MAX_BATCH_COUNT):
                        await self._paint_batch(job_id, pending)
                self.error_message = ""
            except SprayerError as error:
                self.error_message = str(error)

    async def _paint_batch(self, job_id: str, pending: deque[Swath]) -> None:
        swaths = [pending.popleft() for _ in range(min(len(pending), MAX_BATCH_COUNT))]
        try:
            keys = await self._run_on_thread(self._store.paint_swaths, job_id, swaths)
        except SprayerError:
            pending.extend(swaths)
            raise
        if changed := _merge_bounds([(*key, *key) for key in keys]):
            self._bounds[job_id] = _merge_bounds([changed, await self._get_bounds(job_id) or changed])
            self._revision += 1
            self._changes.append((self._revision, job_id, changed))
            self._stale_job_ids.add(job_id)

    async def _get_bounds(self, job_id: str) -> TileBounds | None:
        if job_id not in self._bounds:
            self._bounds.setdefault(job_id, await self._run_on_thread(self._store.read_bounds, job_id))
        return self._bounds[job_id]

    async def _run_on_thread[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)


def _merge_bounds(bounds: Sequence[TileBounds]) -> TileBounds | None:
    if not bounds:
        return None
    lefts, tops, rights, bottoms = zip(*bounds, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _to_degrees(bounds: TileBounds | None) -> list[float] | None:
    """Return west, south, east and north."""
    if not bounds:
        return None
    left, top, right, bottom = (TILE_PX * index for index in bounds)
    return [*to_longitude_latitude(left, bottom + TILE_PX), *to_longitude_latitude(right + TILE_PX, top)]
