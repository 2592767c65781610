"""Seeded properties of the queues that model slow serial links."""

import math
from itertools import accumulate, batched, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprayerd.config.valves import LCUS_COMMAND_S, LcusConfig, ModbusConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.pipeline.pulses import Pulse
from sprayerd.simulation.drive import Drive
from sprayerd.valves.lcus import SequentialEdgeQueue
from sprayerd.valves.modbus import BatchEdgeQueue
from tests.core.simulated_pass import (
    get_wet_intervals_m,
    measure_overlap_m,
    observe_field,
    run_events,
    sample_speed,
)
from tests.rigs import build_config, build_lanes

ROUNDING_S = 1e-9
gaps_ms = st.one_of(st.integers(1, 20), st.integers(1, 300))
plans = st.lists(st.lists(st.tuples(gaps_ms, gaps_ms), max_size=6), min_size=1, max_size=8)


def build_edges(plan):
    return sorted(
        Edge(1 + at_ms / 1000, valve, index % 2 == 0)
        for valve, pulses in enumerate(plan)
        for index, at_ms in enumerate(accumulate(gap_ms for pulse in pulses for gap_ms in pulse))
    )


def simulate_link(queue, edges, lead_s, get_next_start_s, transmit_edges):
    """Queue each edge `lead_s` early. `transmit_edges(now_s)` returns the sent edges and the link's busy duration."""
    pending_edges, sent_edges, now_s, idle_s = edges[::-1], [], 0.0, 0.0
    while True:
        enqueue_s = pending_edges[-1].at_s - lead_s if pending_edges else math.inf
        start_s = max(now_s, idle_s, get_next_start_s())
        now_s = min(enqueue_s, start_s)
        if now_s == math.inf:
            return sent_edges
        if enqueue_s <= start_s:
            queue.add([pending_edges.pop()])
        else:
            changes, busy_s = transmit_edges(now_s)
            sent_edges += changes
            idle_s = now_s + busy_s


def assert_pulses_covered(edges, sent_edges, error_s):
    for valve in {edge.valve for edge in edges}:
        planned_s = [edge.at_s for edge in edges if edge.valve == valve]
        actual_edges = [edge for edge in sent_edges if edge.valve == valve]
        assert [edge.on for edge in actual_edges] == [True, False] * (len(actual_edges) // 2)
        pulses = list(zip(planned_s[::2], planned_s[1::2], strict=True))
        covered_count = 0
        for on, off in zip(actual_edges[::2], actual_edges[1::2], strict=True):
            covered_pulses = [
                pulse for pulse in pulses if on.at_s - ROUNDING_S <= pulse[0] < pulse[1] <= off.at_s + ROUNDING_S
            ]
            covered_count += len(covered_pulses)
            assert covered_pulses[0][0] - on.at_s <= error_s
            assert off.at_s - covered_pulses[-1][1] <= error_s
            assert all(later[0] - earlier[1] <= 2 * error_s for earlier, later in pairwise(covered_pulses))
        assert covered_count == len(pulses)


def simulate_lcus(edges, valve_count):
    queue = SequentialEdgeQueue(valve_count, LCUS_COMMAND_S)

    def transmit_edges(now_s):
        edge = queue.pop(now_s)
        return ([edge._replace(at_s=now_s + LCUS_COMMAND_S)], LCUS_COMMAND_S) if edge else ([], 0.0)

    return simulate_link(queue, edges, (valve_count + 1) * LCUS_COMMAND_S, queue.get_next_start_s, transmit_edges)


def simulate_modbus(edges, valve_count):
    config, queue = ModbusConfig(port="x"), BatchEdgeQueue(valve_count)
    request_s, exchange_s = config.compute_request_s(valve_count), config.compute_exchange_s(valve_count)

    def transmit_edges(now_s):
        effect_s = now_s + request_s + ROUNDING_S / 2
        return [edge._replace(at_s=effect_s) for edge in queue.pop(effect_s, effect_s + exchange_s)], exchange_s

    return simulate_link(
        queue, edges, request_s + exchange_s, lambda: queue.get_first_edge_s() - request_s, transmit_edges
    )


@settings(max_examples=300)
@given(plans)
def test_lcus_covers_every_pulse_within_max_edge_error(plan):
    edges = build_edges(plan)
    assert_pulses_covered(edges, simulate_lcus(edges, len(plan)), LcusConfig(port="x").get_max_edge_error_s(len(plan)))


@settings(max_examples=300)
@given(plans)
def test_modbus_covers_every_pulse_within_max_edge_error(plan):
    edges = build_edges(plan)
    assert_pulses_covered(
        edges, simulate_modbus(edges, len(plan)), ModbusConfig(port="x").get_max_edge_error_s(len(plan))
    )


@pytest.mark.parametrize(("driver", "simulate_driver"), [("lcus", simulate_lcus), ("modbus", simulate_modbus)])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), start_mps=st.floats(1.5, 3), end_mps=st.floats(1.5, 3))
def test_strict_protection_prevents_crop_wetting_over_a_slow_link(driver, simulate_driver, seed, start_mps, end_mps):
    rng, drive = np.random.default_rng(seed), Drive([(0, start_mps), (3, end_mps)], 4)
    # Weeds cover every lane, and each lane has a crop plant at nearly the same distances, so edges queue.
    crop = [
        (near_m, near_m + 0.03, left_m + 0.03, left_m + 0.07)
        for left_m in np.arange(-0.4, 0.35, 0.1)
        for near_m in np.array([2.0, 3.2, 4.4]) + rng.uniform(0, 0.06, 3)
    ]
    config = build_config(
        nozzles=build_lanes(8, 0.1), valves={"driver": driver, "port": "x"}, spray={"crop_protection": "strict"}
    )
    pulses, _ = run_events(config, drive, sample_speed(drive) + observe_field(drive, [(1.2, 5.2, -1, 1)], crop))
    edges = sorted(
        Edge(at_s, pulse.nozzle - 1, on) for pulse in pulses for at_s, on in ((pulse.on_s, True), (pulse.off_s, False))
    )
    sent_edges = simulate_driver(edges, 8)
    for valve in range(8):
        times_s = [edge.at_s for edge in sent_edges if edge.valve == valve]
        fired_pulses = [Pulse(valve + 1, *pair) for pair in batched(times_s, 2, strict=True)]
        wet_m = get_wet_intervals_m(drive, fired_pulses)
        for near_m, far_m, *_ in crop[3 * valve : 3 * valve + 3]:
            assert measure_overlap_m(wet_m, near_m - 0.01, far_m + 0.01) == 0
        assert measure_overlap_m(wet_m, 2.4, 2.9) == pytest.approx(0.5)  # weeds away from the crop are hit
