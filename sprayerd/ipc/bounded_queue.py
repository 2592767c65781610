"""A lock-free, size-bounded queue between two threads. Dropped items are replaced by an `EventGap`."""

from collections import deque
from collections.abc import Iterator
from typing import Never

from sprayerd.core.events import Observation
from sprayerd.ipc.service_messages import EventGap, Snapshot, StepResult, StreamItem

MAX_QUEUE_BYTES = 12_000_000
# Observations may fill this fraction. The rest is reserved for motion and valve edges, which locate the spray.
OBSERVATION_FRACTION = 0.5
EVENT_BYTES = 400
SNAPSHOT_BYTES = 2000
AREA_BYTES = 200


class BoundedQueue[Marker = Never]:
    """A `Marker` is an item that is never dropped."""

    def __init__(self, max_bytes: int = MAX_QUEUE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._items: deque[tuple[StreamItem | Marker, int]] = deque()
        self._enqueued_bytes = self._dequeued_bytes = 0  # each is written by one thread only
        self._gap: EventGap | None = None

    def __bool__(self) -> bool:
        return bool(self._items)

    @property
    def is_congested(self) -> bool:
        return self._enqueued_bytes - self._dequeued_bytes > self._max_bytes * OBSERVATION_FRACTION / 2

    def put(self, item: StreamItem) -> None:
        size_bytes, is_observation = EVENT_BYTES, False
        if isinstance(item, Snapshot):
            if self.is_congested:
                return  # the next snapshot supersedes it
            size_bytes = SNAPSHOT_BYTES
        elif isinstance(item, StepResult) and isinstance(item.event, Observation):
            detection, is_observation = item.event.detection, True
            size_bytes += sum(
                array.nbytes
                for array in (detection.target, detection.protect, detection.valid_mask)
                if array is not None
            )
        if isinstance(item, StepResult) and item.coverage:
            size_bytes += SNAPSHOT_BYTES + AREA_BYTES * (len(item.coverage.sprayed) + len(item.coverage.unsprayed))
        queued_bytes = self._enqueued_bytes - self._dequeued_bytes
        if queued_bytes and queued_bytes + size_bytes > self._max_bytes * (
            OBSERVATION_FRACTION if is_observation else 1
        ):
            dropped = item if isinstance(item, EventGap) else EventGap(item.at_s, item.at_s, is_observation)
            previous = self._gap or dropped
            self._gap = EventGap(
                min(previous.start_s, dropped.start_s),
                dropped.at_s,
                previous.only_observations and dropped.only_observations,
            )
        else:
            self.flush_gap()
            self._append_item(item, size_bytes)

    def put_marker(self, marker: Marker) -> None:
        self.flush_gap()
        self._append_item(marker, EVENT_BYTES)

    def flush_gap(self) -> None:
        """Call after the last `put`."""
        if self._gap:
            self._append_item(self._gap, EVENT_BYTES)
            self._gap = None

    def drain(self) -> Iterator[StreamItem | Marker]:
        """Yield the items queued at the start of the iteration."""
        for _ in range(len(self._items)):
            item, size_bytes = self._items.popleft()
            self._dequeued_bytes += size_bytes
            yield item

    def _append_item(self, item: StreamItem | Marker, size_bytes: int) -> None:
        self._enqueued_bytes += size_bytes
        self._items.append((item, size_bytes))
