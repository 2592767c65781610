"""Encodes the core's steps as the items that are recorded and shown: one path for `run` and `replay`."""

import math
from collections import deque
from collections.abc import Callable

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, Inputs, JobResumed, OperatorCommand, RunEnded, Tick
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Pose
from sprayerd.core.status import Status
from sprayerd.ipc.service_messages import Snapshot, StepResult

SNAPSHOT_INTERVAL_S = 0.1
POSE_INTERVAL_S = 0.1
POSE_CONFIRMATION_TIMEOUT_S = 1.1  # for a later speed sample to correct a predicted pose


class PoseSampler:
    def __init__(self) -> None:
        self._predicted: deque[tuple[float, Pose]] = deque()
        self._due_s = -math.inf

    def pop_final_poses(self, odometry: Odometry, event: Event) -> tuple[tuple[float, Pose], ...]:
        """Return the poses, with their times, that have become final since the last call."""
        now_s, is_last = event.at_s, isinstance(event, RunEnded)
        if now_s >= self._due_s or is_last:
            self._due_s = now_s + POSE_INTERVAL_S - 1e-6
            self._predicted.append((now_s, odometry.get_pose_at(now_s)))
        final_s = now_s if is_last else max(odometry.motion.at_s, now_s - POSE_CONFIRMATION_TIMEOUT_S)
        poses = []
        while self._predicted and self._predicted[0][0] <= final_s:
            at_s, pose = self._predicted.popleft()
            poses.append((at_s, odometry.get_pose_at(at_s) if odometry.has_pose_at(at_s) else pose))
        return tuple(poses)


class StepEncoder:
    def __init__(self, get_status: Callable[[Controller], Status]) -> None:
        self._get_status, self._pose_sampler = get_status, PoseSampler()
        self._snapshot_s = -math.inf

    def encode_step(self, event: Event, controller: Controller) -> list[StepResult | Snapshot]:
        items: list[StepResult | Snapshot] = []
        poses = self._pose_sampler.pop_final_poses(controller.odometry, event)
        swaths = tuple(controller.overlap.swaths)
        if poses or swaths or controller.coverage.update or not isinstance(event, Tick):
            items.append(StepResult(event, controller.coverage.update, poses, swaths))
        changes_state = isinstance(event, OperatorCommand | Inputs | JobResumed | RunEnded)
        if changes_state or event.at_s >= self._snapshot_s + SNAPSHOT_INTERVAL_S:
            self._snapshot_s = event.at_s
            items.append(Snapshot(event.at_s, self._get_status(controller)))
        return items
