"""Runs the recorder on a dedicated thread, so that blocking disk I/O delays nothing else."""

import math
import threading
import time
from collections import deque
from contextlib import closing

from sprayerd.core.faults import Fault
from sprayerd.ipc.bounded_queue import BoundedQueue
from sprayerd.ipc.service_messages import (
    BoomJob,
    EventGap,
    Frame,
    Notices,
    RecorderFactory,
    RecorderProtocol,
    RunInfo,
    SectionOutage,
    StreamItem,
)

WRITE_INTERVAL_S = 0.05
FLUSH_INTERVAL_S = 0.5
MAX_QUEUED_FRAMES = 2
DISK_TIMEOUT_S = 3.0
RETRY_INTERVAL_S = 2.0


class RecorderThread:
    def __init__(self, open_recorder: RecorderFactory, run_info: RunInfo) -> None:
        self.recorded_s = -math.inf
        self.job: BoomJob | None = None
        self.section_outages: tuple[SectionOutage, ...] = ()
        self._open_recorder, self._run_info = open_recorder, run_info
        self._queue = BoundedQueue()
        self._frames: deque[Frame] = deque(maxlen=MAX_QUEUED_FRAMES)
        self._recorder: RecorderProtocol | None = None
        self._error_message = ""
        self._dequeued_s = -math.inf
        self._last_progress_s = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._record_with_retries, name="recorder", daemon=True)
        self._thread.start()

    @property
    def frame_interval_s(self) -> float:
        recorder = self._recorder
        return recorder.frame_interval_s if recorder else 0.0

    @property
    def notices(self) -> Notices:
        recorder = self._recorder
        error_message = (
            "the disk does not answer"
            if time.monotonic() - self._last_progress_s > DISK_TIMEOUT_S
            else self._error_message
        )
        return (dict(recorder.notices) if recorder else {}) | (
            {Fault.NOT_RECORDING: error_message} if error_message else {}
        )

    def put_item(self, item: StreamItem) -> None:
        self._queue.put(item)

    def put_frame(self, frame: Frame) -> None:
        if not self._queue.is_congested:
            self._frames.append(frame)

    def close(self, timeout_s: float) -> None:
        self._queue.flush_gap()
        self._closing.set()
        self._thread.join(timeout_s)

    def _record_with_retries(self) -> None:
        while True:
            is_last_attempt = self._closing.is_set()
            try:
                with closing(self._open_recorder(self._run_info)) as self._recorder:
                    return self._write_items(self._recorder)
            except Exception as error:  # reported as a notice; events stay queued for the retry
                self._error_message, self._last_progress_s = str(error)[:200] or type(error).__name__, time.monotonic()
                self._run_info = self._run_info._replace(
                    restart_count=self._run_info.restart_count + (self._recorder is not None)
                )
                self._recorder = None
            if is_last_attempt:
                return None
            self._closing.wait(RETRY_INTERVAL_S)

    def _write_items(self, recorder: RecorderProtocol) -> None:
        if self._dequeued_s > self.recorded_s:
            recorder.write(EventGap(max(self.recorded_s, self._run_info.start_s), self._dequeued_s))
        job, flushed_s, is_closing = None, time.monotonic(), False
        last_exposure_s: dict[int, float] = {}
        written_outages: set[SectionOutage] = set()
        while not is_closing:
            is_closing = self._closing.wait(0 if self._frames else WRITE_INTERVAL_S)
            if self.job and self.job is not job:
                job = self.job
                recorder.write(job)
            for item in self._queue.drain():
                self._dequeued_s, self._last_progress_s = item.at_s, time.monotonic()
                recorder.write(item)
            if self._frames:
                frame = self._frames.popleft()
                if (
                    frame.exposure_s - last_exposure_s.get(frame.camera, -math.inf)
                    >= recorder.frame_interval_s
                    < math.inf
                ):
                    last_exposure_s[frame.camera] = frame.exposure_s
                    recorder.write_frame(frame)
            self._last_progress_s = time.monotonic()
            if is_closing or self._last_progress_s >= flushed_s + FLUSH_INTERVAL_S:
                for outage in set(self.section_outages) - written_outages:
                    recorder.write(outage)
                    written_outages.add(outage)
                written_outages &= set(self.section_outages)
            if self._last_progress_s >= flushed_s + FLUSH_INTERVAL_S:
                recorder.flush()
                flushed_s, self.recorded_s, self._error_message = self._last_progress_s, self._dequeued_s, ""
