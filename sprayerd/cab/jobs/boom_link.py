"""Shares the catalog, the live map and the recordings between the sections of a boom.

Documents and recordings are pulled in bounded chunks, one at a time, so that they never delay a lease renewal.
"""

import asyncio
import itertools
import math
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from sprayerd.cab.jobs.download_routes import EXPORT_TIMEOUT_S, find_recordings
from sprayerd.cab.jobs.job_service import JobService
from sprayerd.cab.jobs.worker import create_work_directory, run_task
from sprayerd.cluster.node_link import NodeLink
from sprayerd.core.events import GroundCovered
from sprayerd.core.overlap.swath import Swath
from sprayerd.errors import SprayerError
from sprayerd.jobs.catalog import Key
from sprayerd.jobs.database import StoredDocument

POLL_INTERVAL_S = 0.2
CALL_TIMEOUT_S = 20.0
RESEND_INTERVAL_S = 2.0
OFFLINE_TIMEOUT_S = 4.0
CHUNK_BYTES = 128 * 1024
MAX_MESSAGE_BYTES = 32 * 1024**2  # uncompressed; above the largest field
MAX_BACKLOG_COUNT = 10_000  # swaths: about half an hour
MAX_BATCH_COUNT = 100
RESEND_COUNT = 25  # swaths that a section may have lost just before it went offline


class BoomCall(NamedTuple):
    call_id: str
    sender: str
    method: Literal["documents", "extract", "chunk"]
    argument: Any


class BoomReply(NamedTuple):
    call_id: str
    result: Any  # None if the call failed


class SwathBatch(NamedTuple):
    sender: str
    cab_job_id: str
    swaths: tuple[Swath, ...]


class BoomLink:
    def __init__(
        self,
        link: NodeLink,
        service: JobService,
        send_event: Callable[[GroundCovered], None],
        wait_for_recorders: Callable[[], Awaitable[None]],
    ) -> None:
        self._link, self._service = link, service
        self._send_event, self._wait_for_recorders = send_event, wait_for_recorders
        link.job_handlers |= {"call": self._on_call, "reply": self._on_reply, "swaths": self._on_swaths}
        self._replies: dict[str, asyncio.Future[Any]] = {}
        self._call_tasks: dict[tuple[str, str], tuple[str, asyncio.Task[bytes]]] = {}  # by sender and method
        self._extracts: dict[str, BinaryIO] = {}  # by the section that is reading it
        self._backlog: deque[Swath] = deque(maxlen=MAX_BACKLOG_COUNT)
        self._backlog_job_id = service.context.job_id
        self._swath_count = self._sent_count = 0
        self._peer_counts: dict[str, int] = {}  # by name: `_sent_count` when that section was last online

    def add_swaths(self, swaths: Sequence[Swath]) -> None:
        self._discard_stale_backlog()
        self._backlog += swaths
        self._swath_count += len(swaths)

    async def run(self) -> None:
        await asyncio.gather(self._pull_documents(), self._publish_swaths())

    async def fetch_extracts(self, section_name: str, job_ids: Collection[str], path: Path) -> bool:
        """Return False if the section is offline, or has no recording of the job."""
        size_bytes = await self._call(section_name, "extract", sorted(job_ids), EXPORT_TIMEOUT_S)
        if not isinstance(size_bytes, int):
            return False
        with await asyncio.to_thread(path.open, "wb") as file:
            for offset in range(0, size_bytes, CHUNK_BYTES):
                if not isinstance(chunk := await self._call(section_name, "chunk", offset, CALL_TIMEOUT_S), bytes):
                    return False
                await asyncio.to_thread(file.write, chunk)
        return True

    async def _call(self, section_name: str, method: Any, argument: object, timeout_s: float) -> Any:
        """Return None if the call fails, times out, or its section goes offline."""
        if not (node_id := await self._wait_for_node_id(section_name)):
            return None
        call = BoomCall(secrets.token_hex(6), self._service.section_name, method, argument)
        reply = self._replies[call.call_id] = asyncio.get_running_loop().create_future()
        deadline_s = time.monotonic() + timeout_s
        try:
            while not reply.done() and time.monotonic() < deadline_s:
                self._link.publish_job_message("call", _encode(call), section_name)  # either message may be lost
                await asyncio.wait([reply], timeout=RESEND_INTERVAL_S)
                if not reply.done() and await self._wait_for_node_id(section_name) != node_id:
                    break
            return reply.result() if reply.done() else None
        finally:
            del self._replies[call.call_id]

    async def _wait_for_node_id(self, section_name: str) -> str | None:
        """A busy section may miss a few reports without being offline."""
        deadline_s = time.monotonic() + OFFLINE_TIMEOUT_S
        while (now_s := time.monotonic()) < deadline_s:
            for report in self._link.node.list_online_reports(now_s):
                if report.section.name == section_name:
                    return report.speaker
            await asyncio.sleep(POLL_INTERVAL_S)
        return None

    def _on_reply(self, payload: bytes) -> None:
        reply = _decode(payload, BoomReply)
        if reply and (future := self._replies.get(reply.call_id)) and not future.done():
            future.set_result(reply.result)

    def _on_call(self, payload: bytes) -> None:
        if (call := _decode(payload, BoomCall)) and call.sender in self._link.section_names:
            call_id, task = self._call_tasks.get((call.sender, call.method), ("", None))
            if call_id != call.call_id:
                if task:
                    task.cancel()
                self._call_tasks[call.sender, call.method] = call.call_id, asyncio.create_task(self._handle_call(call))
            elif task and task.done():
                self._link.publish_job_message("reply", task.result(), call.sender)

    async def _handle_call(self, call: BoomCall) -> bytes:
        result: object = None
        with suppress(SprayerError, OSError, KeyError, msgspec.ValidationError):
            if call.method == "documents":
                revisions = dict(msgspec.convert(call.argument, list[tuple[Key, str]]))
                result = await self._service.catalog.read_newer(revisions, CHUNK_BYTES)
            elif call.method == "extract":
                result = await self._write_extracts(call.sender, msgspec.convert(call.argument, list[str]))
            else:
                result = await asyncio.to_thread(self._read_chunk, call.sender, msgspec.convert(call.argument, int))
        self._link.publish_job_message("reply", reply := _encode(BoomReply(call.call_id, result)), call.sender)
        return reply

    async def _write_extracts(self, sender: str, job_ids: list[str]) -> int | None:
        await self._wait_for_recorders()
        progresses = [self._service.tracker.get_progress(job_id) for job_id in job_ids]
        paths = await asyncio.to_thread(lambda: [path for item in progresses for path in find_recordings(item)])
        if not paths:
            return None
        async with create_work_directory() as directory:
            await run_task("write_extracts", EXPORT_TIMEOUT_S, paths, directory / "extracts.zip")
            file = await asyncio.to_thread((directory / "extracts.zip").open, "rb")
        if previous_file := self._extracts.get(sender):
            previous_file.close()
        self._extracts[sender] = file
        return file.seek(0, 2)

    def _read_chunk(self, sender: str, offset: int) -> bytes:
        file = self._extracts[sender]
        size_bytes = file.seek(0, 2)
        file.seek(offset)
        chunk = file.read(CHUNK_BYTES)
        if offset + CHUNK_BYTES >= size_bytes:
            self._extracts.pop(sender).close()
        return chunk

    async def _pull_documents(self) -> None:
        catalog, node = self._service.catalog, self._link.node
        for attempt in itertools.count():
            await asyncio.sleep(POLL_INTERVAL_S)
            reports = node.list_online_reports(time.monotonic())
            names = [
                report.section.name for report in reports if report.catalog_digest not in ("", catalog.shared_digest)
            ]
            if names and catalog.is_loaded:
                revisions = list(catalog.list_shared_revisions().items())
                documents = await self._call(names[attempt % len(names)], "documents", revisions, CALL_TIMEOUT_S)
                with suppress(SprayerError, msgspec.ValidationError):  # the sections then disagree on the job
                    async with self._service.lock:
                        await catalog.merge(msgspec.convert(documents or [], list[StoredDocument]))

    def _get_cab_job_id(self) -> str:
        return self._service.context.job_id if self._service.context.signature else ""

    def _discard_stale_backlog(self) -> None:
        if self._backlog_job_id != self._service.context.job_id:
            self._backlog_job_id = self._service.context.job_id
            self._backlog.clear()

    async def _publish_swaths(self) -> None:
        """When a section returns, what it has missed is sent again. Painting a swath twice changes nothing."""
        online_ids = set[str]()
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            self._link.node.catalog_digest = self._service.catalog.shared_digest  # here, as a pull may block
            self._discard_stale_backlog()
            reports = self._link.node.list_online_reports(time.monotonic())
            reports = [report for report in reports if report.section.cab_job_id == self._get_cab_job_id()]
            for report in reports:
                if report.speaker not in online_ids:
                    self._sent_count = min(
                        self._sent_count, self._peer_counts.get(report.section.name, 0) - RESEND_COUNT
                    )
            online_ids, first_count = {report.speaker for report in reports}, self._swath_count - len(self._backlog)
            start_index = max(0, self._sent_count - first_count)
            if swaths := tuple(itertools.islice(self._backlog, start_index, start_index + MAX_BATCH_COUNT)):
                batch = SwathBatch(self._service.section_name, self._get_cab_job_id(), swaths)
                self._link.publish_job_message("swaths", _encode(batch))
            self._sent_count = first_count + start_index + len(swaths)
            self._peer_counts |= {report.section.name: self._sent_count for report in reports}

    def _on_swaths(self, payload: bytes) -> None:
        batch = _decode(payload, SwathBatch)
        if batch and batch.sender != self._service.section_name and batch.cab_job_id == self._get_cab_job_id():
            swaths = tuple(swath for swath in batch.swaths if swath.is_valid)
            self._service.live_map.add_swaths(self._service.context.job_id, swaths)
            self._send_event(GroundCovered(math.nan, swaths))


def _encode(message: object) -> bytes:
    return zstd.compress(msgspec.msgpack.encode(message))


def _decode[Message](payload: bytes, message_type: type[Message]) -> Message | None:
    try:
        return msgspec.msgpack.decode(zstd.ZstdDecompressor().decompress(payload, MAX_MESSAGE_BYTES), type=message_type)
    except zstd.ZstdError, msgspec.DecodeError, RecursionError:
        return None
