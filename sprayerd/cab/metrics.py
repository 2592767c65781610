"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sprayerd.core.faults import Fault
from sprayerd.ipc.service_messages import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
COUNTERS = {
    "covered_m2": ("covered_square_meters", "Ground sprayed, seen to be clean or missed"),
    "clean_m2": ("clean_square_meters", "Ground seen to be clean"),
    "missed_m2": ("missed_square_meters", "Ground missed for any reason"),
    "sprayed_m2": ("sprayed_square_meters", "Ground sprayed"),
    "unseen_m2": ("unseen_square_meters", "Ground that no camera observed"),
    "too_slow_m2": ("too_slow_square_meters", "Ground passed too slowly for the dose"),
    "faulted_m2": ("faulted_square_meters", "Ground passed with nozzles closed by a fault"),
    "withheld_m2": ("withheld_square_meters", "Ground with weeds that crop protection left unsprayed"),
    "late_m2": ("late_square_meters", "Ground with weeds for which the valve could not open in time"),
    "lead_in_m2": ("lead_in_square_meters", "Ground behind the first frame"),
    "zoned_m2": ("zoned_square_meters", "Ground held off by a no-spray zone or the boundary"),
    "switched_off_m2": ("switched_off_square_meters", "Ground held off by a section switch"),
    "disarmed_m2": ("disarmed_square_meters", "Ground passed while disarmed"),
    "repeated_m2": ("repeated_square_meters", "Ground passed again after reversing"),
    "overlap_m2": ("overlap_square_meters", "Ground held off because another pass had dosed it"),
    "blanket_m2": ("blanket_square_meters", "Sprayed ground that had only the dual mode's blanket"),
    "driven_m2": ("driven_square_meters", "All ground passed"),
    "litres": ("commanded_liters", "Liquid commanded, scaled by any flow or pressure sensor"),
    "pulses": ("pulses", "Valve openings"),
    "late_sprays": ("late_sprays", "Sprays that began late"),
    "looks": ("looks", "Frames through the detector and into the plan"),
    "frames_dropped": ("frames_dropped", "Frames dropped while the detector was busy"),
    "frames_damaged": ("frames_damaged", "Frames skipped as empty, truncated or undecodable"),
    "lease_lapses": ("lease_lapses", "Stalls that closed the valves"),
}
# Status field: (metric name, help text, factor to the Prometheus base unit).
GAUGES = {
    "armed": ("armed", "1 while valves may open", 1),
    "alarm": ("alarm", "1 while the alarm is on", 1),
    "speed_kmh": ("speed_meters_per_second", "Ground speed", 1 / 3.6),
    "top_speed_kmh": ("top_speed_meters_per_second", "Top safe speed", 1 / 3.6),
    "boom_height_m": ("boom_height_meters", "Height of the lowest tracking camera", 1),
    "placement_uncertainty_mm": ("placement_uncertainty_meters", "Standard deviation of the spray's position", 1e-3),
    "saved_pct": ("saved_ratio", "Clean ground over covered ground", 0.01),
    "tank_left_l": ("tank_left_liters", "Estimated tank contents", 1),
    "look_delay_ms": ("look_delay_seconds", "Latency from exposure to the detection result", 1e-3),
}


class _StatusCollector(Collector):
    def __init__(self, snapshot: Snapshot, now_s: float) -> None:
        self._status, self._age_s = snapshot.status, now_s - snapshot.at_s

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for key, (name, help_text) in COUNTERS.items():
            yield CounterMetricFamily(f"sprayerd_{name}", help_text, getattr(status.totals, key))
        for key, (name, help_text, factor) in GAUGES.items():
            if (value := getattr(status, key)) is not None:
                yield GaugeMetricFamily(f"sprayerd_{name}", help_text, value * factor)
        yield GaugeMetricFamily(
            "sprayerd_unmeasured_seconds", "Time missed with no speed or position", status.totals.unmeasured_s
        )
        yield GaugeMetricFamily("sprayerd_open_nozzles", "Valves open now", len(status.open_nozzles))
        yield GaugeMetricFamily("sprayerd_status_age_seconds", "Age of the main process's last status", self._age_s)
        faults = GaugeMetricFamily("sprayerd_faults", "Active faults of each kind", labels=["code"])
        for fault in Fault:
            faults.add_metric([fault.value], sum(active.code is fault for active in status.faults))
        yield faults


def format_metrics(snapshot: Snapshot, now_s: float) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(snapshot, now_s))
    return generate_latest(registry)
