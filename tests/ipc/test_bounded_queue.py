import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, ValveEdgesFired
from sprayerd.ipc.bounded_queue import EVENT_BYTES, BoundedQueue
from sprayerd.ipc.service_messages import EventGap, StepResult

MAX_BYTES = 20 * EVENT_BYTES


def build_observation_step(at_s):
    return StepResult(Observation(at_s, 0, at_s, (40, 30), DetectionResult(np.zeros((30, 40), np.uint8))))


def build_edge_step(at_s):
    return StepResult(ValveEdgesFired(at_s, (), ()))


@given(
    st.lists(st.sampled_from([build_observation_step] * 8 + [build_edge_step] * 20 + [None]), min_size=50, max_size=300)
)
def test_every_event_is_delivered_in_order_or_covered_by_a_gap(steps):
    queue, enqueued, dequeued = BoundedQueue(MAX_BYTES), [], []
    for at_s, build_step in enumerate(steps):
        if build_step:
            enqueued.append(build_step(at_s))
            queue.put(enqueued[-1])
        else:
            dequeued += (batch := list(queue.drain()))
            assert len(batch) <= MAX_BYTES / EVENT_BYTES + 1
    queue.flush_gap()
    dequeued += queue.drain()
    assert [item.at_s for item in dequeued] == sorted({item.at_s for item in dequeued})
    gaps, dequeued_ids = [item for item in dequeued if isinstance(item, EventGap)], {id(item) for item in dequeued}
    for item in enqueued:
        enclosing_gaps = [gap for gap in gaps if gap.start_s <= item.at_s <= gap.at_s]
        assert len(enclosing_gaps) == (id(item) not in dequeued_ids)
        assert isinstance(item.event, Observation) or not any(gap.only_observations for gap in enclosing_gaps)


def test_observations_are_dropped_before_valve_edges():
    queue = BoundedQueue(MAX_BYTES)
    for at_s in range(100):
        queue.put(build_observation_step(at_s))
    for at_s in range(100, 108):
        queue.put(build_edge_step(at_s))
    dequeued = list(queue.drain())
    assert dequeued[-9:] == [EventGap(2, 99, only_observations=True), *map(build_edge_step, range(100, 108))]
