"""The per-valve state that a driver keeps: pending edges, current states and fired edges."""

from collections import deque
from collections.abc import Sequence

from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves.driver import FiredEdge


class ValveStateTracker:
    """Each valve's fired edges are in time order, alternating on and off."""

    def __init__(self, valve_count: int) -> None:
        self.is_open = [False] * valve_count
        self._changed_s = [0.0] * valve_count
        self._fired_edges: list[FiredEdge] = []

    def record_edge(self, planned_edge: Edge, at_s: float) -> None:
        _, valve, on = planned_edge
        if self.is_open[valve] != on:
            self.is_open[valve] = on
            self._changed_s[valve] = max(at_s, self._changed_s[valve])
            self._fired_edges.append(FiredEdge(Edge(self._changed_s[valve], valve, on), planned_edge.at_s))

    def record_all_closed(self, at_s: float) -> None:
        for valve in range(len(self.is_open)):
            self.record_edge(Edge(at_s, valve, False), at_s)

    def drain_fired_edges(self) -> list[FiredEdge]:
        fired_edges, self._fired_edges = self._fired_edges, []
        return fired_edges


class EdgeQueue:
    """One FIFO of pending edges per valve. Subclasses choose which edges to transmit next."""

    def __init__(self, valve_count: int) -> None:
        self._pending_edges: list[deque[Edge]] = [deque() for _ in range(valve_count)]

    def add(self, edges: Sequence[Edge]) -> None:
        for edge in edges:
            self._pending_edges[edge.valve].append(edge)

    def clear(self) -> None:
        for edges in self._pending_edges:
            edges.clear()
