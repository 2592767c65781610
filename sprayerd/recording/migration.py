"""Recomputes the poses, coverage and totals, which are missing or incorrect in a version 1 recording."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import cast

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, Inputs, OperatorCommand, RunEnded, Tick, ValveEdgesFired
from sprayerd.core.scheduling.plan import Edge, Mode
from sprayerd.errors import SprayerError
from sprayerd.pipeline.step_encoder import PoseSampler
from sprayerd.recording.messages import GapRecord, StateRecord, TotalsRecord
from sprayerd.recording.reader import INPUT_EVENT_TYPES, RecordingReader, read_ordered_events
from sprayerd.recording.summaries import CoverageMerger, encode_pose

TICK_INTERVAL_S = 0.05
MERGE_INTERVAL_S = 0.5


def recompute_version_1(recording: RecordingReader, states: Sequence[StateRecord]) -> Iterator[object]:
    """Step a controller over the recorded inputs and fired edges, and yield version 2 messages."""
    controller, pose_sampler, merger = Controller(recording.job.rig), PoseSampler(), CoverageMerger()
    edges = _read_edges(recording)
    last_merge_s, totals = -math.inf, controller.coverage.totals.to_dict()
    recorded_items = heapq.merge(read_ordered_events(recording, INPUT_EVENT_TYPES), edges, states, key=_get_time_s)
    for event in _add_ticks(_restore_lost_commands(recorded_items, controller), states):
        with suppress(SprayerError):  # the recorded controller accepted this command in a state lost in a gap
            controller.step(event)
        yield from (encode_pose(*sample) for sample in pose_sampler.pop_final_poses(controller.odometry, event))
        if update := controller.coverage.update:
            merger.add_update(update)
            totals = update.totals
        if event.at_s >= last_merge_s + MERGE_INTERVAL_S or isinstance(event, RunEnded):
            last_merge_s = event.at_s
            yield from merger.pop_messages(event.at_s)
    yield TotalsRecord(controller.now_s, totals)
    # Version 1 has no end marker, but a clean shutdown disarms first.
    if states and not states[-1].armed:
        yield RunEnded(controller.now_s)


def _restore_lost_commands(items: Iterable[Event | StateRecord], controller: Controller) -> Iterator[Event]:
    """A gap may have lost a command, whose effect the next recorded state shows."""
    for item in items:
        if not isinstance(item, StateRecord):
            yield item
            continue
        if item.armed and controller.arming.switched_off:
            yield Inputs(item.at_s, master_switch=True)
        if item.armed != controller.arming.armed:
            yield OperatorCommand(item.at_s, "arm" if item.armed else "disarm")
        if (item.mode, item.sensitivity) != (controller.mode, controller.planner.ground_map.sensitivity):
            yield OperatorCommand(item.at_s, "set", cast(Mode, item.mode), item.sensitivity)


def _get_time_s(event: Event | StateRecord) -> float:
    return event.at_s


def _add_ticks(events: Iterator[Event], states: Sequence[StateRecord]) -> Iterator[Event]:
    now_s = tick_s = states[0].at_s if states else None
    for event in events:
        tick_s = event.at_s if tick_s is None else tick_s
        while tick_s < event.at_s:
            yield Tick(tick_s)
            tick_s += TICK_INTERVAL_S
        now_s = event.at_s
        yield event
    if now_s is not None:
        yield RunEnded(now_s)


def _read_edges(recording: RecordingReader) -> list[ValveEdgesFired]:
    """Close the open valves at the start of each gap, and reopen those whose next edge shows them open at its end."""
    messages = list(recording.read_messages(ValveEdgesFired, GapRecord))
    intervals_s = [
        (gap.from_s, gap.at_s) for gap in messages if isinstance(gap, GapRecord) and not gap.only_observations
    ]
    gaps_s = deque(sorted([*intervals_s, *recording.damaged_intervals_s]))
    events = [message for message in messages if isinstance(message, ValveEdgesFired)]
    added_edges: list[Edge] = []
    open_valves: set[int] = set()
    gap_end_s, known_valves = None, set[int]()
    for event in events:
        while gaps_s and gaps_s[0][0] < event.at_s:
            gap_start_s, gap_end_s = gaps_s.popleft()
            added_edges += [Edge(gap_start_s, valve, False) for valve in open_valves]
            open_valves, known_valves = set(), set()
        for edge in event.edges:
            if gap_end_s is not None and not edge.on and edge.valve not in known_valves:
                added_edges.append(Edge(min(gap_end_s, edge.at_s), edge.valve, True))
            known_valves.add(edge.valve)
            (open_valves.add if edge.on else open_valves.discard)(edge.valve)
    return sorted(
        [*(ValveEdgesFired(edge.at_s, (edge,), (edge.at_s,)) for edge in added_edges), *events], key=_get_time_s
    )
