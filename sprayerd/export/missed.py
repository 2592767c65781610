"""The map of traversed ground where spray was missed or inhibited, with the reason."""

from collections.abc import Iterator, Sequence

import numpy as np

from sprayerd.core.coverage.totals import get_coverage_class
from sprayerd.core.faults import Fault
from sprayerd.export.job_time_series import Rows
from sprayerd.export.layer import TIME_COLUMN, FeatureBatch, FeatureGroup, MapLayer
from sprayerd.export.section_recording import SectionRecording, Strips
from sprayerd.ipc.service_messages import SectionOutage

COLUMNS = {TIME_COLUMN: 3, "along_m": 3, "right_m": 3, "length_m": 3, "area_m2": 6, "speed_kmh": 1}
NOT_RECORDED = "not recorded"
NOMINAL_SPEED_MPS = 1e-3  # apportions a strip's area by time while the odometer distance is constant


def build_missed_layer(sections: Sequence[SectionRecording]) -> MapLayer:
    groups = []
    for section in sections:
        for reason, rows in section.time_series.unsprayed.items():
            groups.append(_build_group(section, reason, rows))
        if len(intervals_s := section.time_series.unrecorded_intervals_s):
            batches = (segments.batch for segments in section.build_segments(section.build_boom_strips(intervals_s)))
            groups.append(
                FeatureGroup(
                    section.text_attributes | {"reason": NOT_RECORDED, "class": ""},
                    section.trajectory.projection,
                    batches,
                )
            )
    for reporting_section, outages in find_section_outages(sections):
        rows = np.array(
            [
                (outage.left_m, outage.right_m, outage.start_s, outage.at_s, outage.area_m2)
                for outage in outages
                if outage.area_m2
            ]
        )
        if len(rows):
            groups.append(_build_group(reporting_section, Fault.SECTION_LOST, rows))
            groups[-1].text_attributes["section"] = outages[0].section
    return MapLayer("missed", ("field", "section", "reason", "class"), COLUMNS, groups)


def find_section_outages(
    sections: Sequence[SectionRecording],
) -> Iterator[tuple[SectionRecording, list[SectionOutage]]]:
    """Every peer records a section's outages. Yield those of the peer with the greatest total `distance_m`."""
    records: dict[tuple[str, str], dict[str, list[tuple[SectionRecording, list[SectionOutage]]]]] = {}
    isolated_names = {
        section.time_series.job.section
        for section in sections
        for state in section.time_series.states[-1:]
        if any(fault.code == Fault.BROKER_LOST for fault in state.faults)
    }
    for section in sections:
        time_series = section.time_series
        for name, outages in time_series.section_outages.items():
            # A section that only lost its link, until the end, has counted the last outage's ground itself.
            counted_outages = list(outages.values())[: -1 if name in isolated_names else None]
            if counted_outages:
                by_reporter = records.setdefault((time_series.boom_job_id, name), {})
                by_reporter.setdefault(time_series.job.section, []).append((section, counted_outages))
    for by_reporter in records.values():
        yield from max(
            by_reporter.values(), key=lambda runs: sum(outage.distance_m for _, outages in runs for outage in outages)
        )


def _build_group(section: SectionRecording, reason: str, rows: Rows) -> FeatureGroup:
    text_attributes = section.text_attributes | {"reason": str(reason), "class": get_coverage_class(reason).value}
    return FeatureGroup(text_attributes, section.trajectory.projection, _build_areas(section, rows))


def _build_areas(section: SectionRecording, rows: Rows) -> Iterator[FeatureBatch]:
    """The coverage tracker's area is divided among the straight segments by their length."""
    left_m, right_m, start_s, end_s, area_m2 = rows.T
    centre_m = (left_m + right_m) / 2
    ahead_m = np.interp(centre_m, *np.transpose([(nozzle.right_m, nozzle.ahead_m) for nozzle in section.nozzles]))
    bands = ahead_m[:, None] + 1j * rows[:, :2]

    def measure_length_m(strips: Strips) -> Rows:
        start_m, end_m = (section.trajectory.get_travel_m(at_s, centre_m[strips.band_indices]) for at_s in strips[1:])
        return np.asarray(np.abs(end_m - start_m) + NOMINAL_SPEED_MPS * (strips.end_s - strips.start_s))

    strips = Strips(np.arange(len(rows)), start_s, np.maximum(end_s, start_s + 1e-6))
    lengths_m = measure_length_m(strips)
    for index, segments, batch in section.build_segments(strips, bands):
        batch.values["area_m2"] = area_m2[index] * measure_length_m(segments) / lengths_m[index]
        yield batch
