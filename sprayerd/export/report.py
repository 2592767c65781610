"""Writes a job's report as one self-contained HTML page."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import tomlkit
from markupsafe import Markup, escape

from sprayerd.core.coverage.totals import INHIBITED_CLASSES, Reason, get_coverage_class
from sprayerd.core.faults import FAULT_TABLE, Fault
from sprayerd.core.geofence.allowed_ground import build_field_and_exclusions
from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.odometry.track import Points
from sprayerd.core.spray_settings import format_settings
from sprayerd.export.as_applied import OVERDOSE, UNDERDOSE, build_applied_layer, build_dose_layer
from sprayerd.export.job_summary import list_warnings, sum_totals
from sprayerd.export.layer import FeatureBatch, MapLayer
from sprayerd.export.missed import NOT_RECORDED, build_missed_layer
from sprayerd.export.report_map import SvgCanvas, SvgLayer
from sprayerd.export.section_recording import SectionRecording, find_projection, read_sections
from sprayerd.recording.messages import FaultRecord, StateRecord
from sprayerd.recording.reader import RecordingReader

STARTUP_GRACE_S = 1.0  # faults that clear within this time of the start, before the first readings, are not listed
MIN_LISTED_AREA_M2 = 0.005
COVERED_COLOUR, SPRAYED_COLOUR, BOUNDARY_COLOUR, EXCLUSION_COLOUR = "#ddd5bf", "#0a5fd0", "#2e7d32", "#c62828"
MISSED_COLOURS = "#e8590c", "#ae3ec9", "#f2b705", "#0ca678", "#e64980", "#795548"
FAULTS_BY_CODE = {fault.value: entry for fault, entry in FAULT_TABLE.items()}
# The detail of these faults names other sections, and the recording section only reports them.
_PEER_FAULTS = Fault.SECTION_LOST, Fault.SECTION_DISARMED

type FaultKey = tuple[str, int | None, str]  # code, number, and the other section that it concerns


class LegendEntry(NamedTuple):
    text: str
    remedy: str
    colour: str = ""  # inhibited areas are grey


LEGEND = {code: LegendEntry(entry.text, entry.remedy) for code, entry in FAULTS_BY_CODE.items()} | {
    Reason.UNSEEN: LegendEntry("No camera saw it", "Slow down, turn more widely, or check the cameras."),
    Reason.NO_CAMERA: LegendEntry("No camera covers the nozzle", "Raise, move or add a camera."),
    Reason.LEAD_IN: LegendEntry("It lay behind the first frame", "Start the daemon before the pass."),
    Reason.LATE: LegendEntry("The valve could not open in time", "Slow down, or mount the camera further ahead."),
    Reason.WITHHELD: LegendEntry("Weeds withheld to protect the crop", "Use narrower bands, or a selective product."),
    Reason.TOO_SLOW: LegendEntry("Too slow for the dose", "Drive faster, or fit smaller nozzles."),
    Reason.STOPPED: LegendEntry("The nozzle was all but standing", "Stop and turn off the field."),
    Reason.NO_SPRAY_ZONE: LegendEntry("No-spray zone, or outside the boundary", "", "#8d99a6"),
    Reason.SECTION_OFF: LegendEntry("Its section was switched off", "", "#5f6b7a"),
    Reason.DISARMED: LegendEntry("Disarmed", "", "#b9c0c8"),
    Reason.REVERSED: LegendEntry("Crossed in reverse", "", "#a5adb7"),
    Reason.OVERLAP: LegendEntry("Already dosed on another pass", "", "#c3cad2"),
    Reason.REPEATED: LegendEntry("Driven again after reversing", "", "#d5d9de"),
    NOT_RECORDED: LegendEntry("Not recorded: it may have been sprayed", "Check the disk."),
    UNDERDOSE: LegendEntry("Under the allowed dose", "Slow down.", "#66d9e8"),
    OVERDOSE: LegendEntry("Over the allowed dose", "Brake more gently, and prime off the field.", "#1b1464"),
}


class _LegendShapes:
    """The features of one entry in the legend, and their area."""

    def __init__(self) -> None:
        self.area_m2 = 0.0
        self._corners: list[Points] = []

    @property
    def corners(self) -> Points:
        self._corners = [np.vstack([np.zeros((0, 4), np.complex64), *self._corners])]
        return self._corners[0]

    def add_batches(self, batches: Iterable[FeatureBatch], *, is_on_map: bool) -> None:
        for batch in batches:
            self.area_m2 += float(batch.values["area_m2"].sum())
            if is_on_map:
                self._corners.append(batch.corners.astype(np.complex64))


def write_report(recordings: Sequence[RecordingReader], path: Path, diary: dict[str, Any] | None = None) -> list[str]:
    """Return the warnings that the page also shows. `diary` is the entry of a job that is in the cab's diary."""
    sections = read_sections(recordings)
    # If any section is georeferenced, those without a projection are not drawn.
    projection = find_projection(sections)
    covered, sprayed = _LegendShapes(), _LegendShapes()
    for section in sections:
        armed_strips = section.build_boom_strips(section.find_state_intervals(lambda state: state.armed))
        covered.add_batches(
            (segments.batch for segments in section.build_segments(armed_strips)),
            is_on_map=section.trajectory.projection is projection,
        )
    for group in build_applied_layer(sections).groups:
        sprayed.add_batches(group.batches, is_on_map=group.projection is projection)
    unsprayed, dose_violations = (
        _group_by_reason(build_layer(sections), projection) for build_layer in (build_missed_layer, build_dose_layer)
    )
    inhibited = {
        reason: shapes for reason, shapes in unsprayed.items() if get_coverage_class(reason) in INHIBITED_CLASSES
    }
    missed = {reason: shapes for reason, shapes in unsprayed.items() if reason not in inhibited}

    canvas = SvgCanvas([np.vstack([shapes.corners for shapes in (covered, *missed.values())])])
    layers, colours = [canvas.draw_quads("Covered", COVERED_COLOUR, covered.corners)], cycle(MISSED_COLOURS)

    def add_layers(shapes_by_reason: dict[str, _LegendShapes]) -> list[dict[str, Any]]:
        rows = []
        for reason, shapes in shapes_by_reason.items():
            entry = LEGEND.get(reason, LegendEntry(reason, ""))
            layers.append(canvas.draw_quads(entry.text, entry.colour or next(colours), shapes.corners))
            rows.append(entry._asdict() | {"reason": reason, "colour": layers[-1].colour, "area_m2": shapes.area_m2})
        return rows

    inhibited_rows, missed_rows = add_layers(inhibited), add_layers(missed)
    layers.append(canvas.draw_quads("Sprayed", SPRAYED_COLOUR, sprayed.corners))
    dose_rows = add_layers(dose_violations)
    warnings = list_warnings(sections)
    runs = sorted(map(_describe_run, sections), key=lambda run: run["start_unix_s"])
    page = _load_template().stream(
        name=", ".join(dict.fromkeys(recording.job.name for recording in recordings if recording.job.name))
        or "Spraying job",
        diary=diary,
        runs=runs,
        duration_s=max(run["start_unix_s"] + run["duration_s"] for run in runs) - runs[0]["start_unix_s"],
        totals=sum_totals(sections),
        is_metered=all(section.time_series.is_metered for section in sections),
        canvas=canvas,
        has_projection=projection is not None,
        layers=[layer for layer in layers if layer.paths or layer.png_base64],
        zones=_draw_zones(sections, canvas),
        missed=missed_rows,
        held_off=inhibited_rows,
        dose_violations=dose_rows,
        faults=_list_faults(sections),
        warnings=warnings,
    )
    page.dump(str(path), "utf-8")
    return warnings


def _group_by_reason(layer: MapLayer, projection: MapProjection | None) -> dict[str, _LegendShapes]:
    """Return the groups in descending order of area."""
    groups = defaultdict[str, _LegendShapes](_LegendShapes)
    for group in layer.groups:
        groups[group.text_attributes["reason"]].add_batches(group.batches, is_on_map=group.projection is projection)
    by_area = sorted(groups.items(), key=lambda item: -item[1].area_m2)
    return {reason: shapes for reason, shapes in by_area if shapes.area_m2 >= MIN_LISTED_AREA_M2}


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"area": _format_area, "duration": _format_duration, "code_spans": _format_code_spans}
    return environment.get_template("report.html.jinja")


def _draw_zones(sections: Sequence[SectionRecording], canvas: SvgCanvas) -> list[SvgLayer]:
    for section in sections:
        if (zones := section.time_series.job.rig.zones) and section.trajectory.projection:
            field, exclusions = build_field_and_exclusions(zones, section.trajectory.projection)
            layers = (
                canvas.draw_polygon("Boundary", BOUNDARY_COLOUR, field),
                canvas.draw_polygon("No-spray zone", EXCLUSION_COLOUR, exclusions),
            )
            return [layer for layer in layers if layer.paths]
    return []


def _describe_run(section: SectionRecording) -> dict[str, Any]:
    time_series, start_s = section.time_series, section.time_series.run_start.start_s
    clock = "GNSS time" if time_series.has_gnss_time else "the computer's clock"
    return {
        "job": time_series.job,
        "file": time_series.recording.path.name,
        "boom_job_id": time_series.boom_job_id,
        "start_unix_s": start_s + time_series.unix_offset_s,
        "start_time": time_series.format_time(start_s, f"%Y-%m-%d %H:%M UTC by {clock}"),
        "duration_s": time_series.end_s - start_s,
        "armed_s": float(np.diff(section.find_state_intervals(lambda state: state.armed)).sum()),
        "targets": time_series.get_class_names("spray"),
        "protected": time_series.get_class_names("protect"),
        "settings": list(
            dict.fromkeys(
                format_settings(state.mode, state.sensitivity, state.min_weed_mm) for state in time_series.states
            )
        ),
        "config": tomlkit.dumps(time_series.job.config),
    }


def _list_faults(sections: Sequence[SectionRecording]) -> list[dict[str, Any]]:
    rows = []
    for section in sections:
        time_series = section.time_series
        details = {
            key: fault.detail
            for state in time_series.states
            for fault in state.faults
            for key in _get_fault_keys(fault)
        }
        for key, detail in details.items():
            intervals_s = section.find_state_intervals(partial(_has_fault, key))
            if not len(intervals_s := intervals_s[intervals_s[:, 1] > time_series.run_start.start_s + STARTUP_GRACE_S]):
                continue
            (code, number, peer), section_name = key, time_series.job.section
            subject = [section_name and f"section {section_name}", number and f"number {number}", detail]
            rows.append(
                {
                    "text": FAULTS_BY_CODE[code].text if code in FAULTS_BY_CODE else code,
                    "effect": FAULTS_BY_CODE[code].effect.value if code in FAULTS_BY_CODE else "",
                    "subject": f"section {peer}" if peer else ", ".join(map(str, filter(None, subject))),
                    "reporter": section_name if peer else "",
                    "first_time": time_series.format_time(intervals_s[0, 0], "%H:%M:%S"),
                    "count": len(intervals_s),
                    "duration_s": float(np.diff(intervals_s).sum()),
                }
            )
    # Every other section reports a peer's fault: list it from the first of them.
    reporters = {(row["text"], row["subject"]): row["reporter"] for row in reversed(rows)}
    return [row for row in rows if row["reporter"] == reporters[row["text"], row["subject"]]]


def _get_fault_keys(fault: FaultRecord) -> list[FaultKey]:
    peers = fault.detail.split(", ") if fault.code in _PEER_FAULTS else [""]
    return [(fault.code, fault.number, peer) for peer in peers]


def _has_fault(key: FaultKey, state: StateRecord) -> bool:
    return any(key in _get_fault_keys(fault) for fault in state.faults)


def _format_code_spans(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", escape(text)))


def _format_area(area_m2: float) -> str:
    return (
        f"{area_m2 / 10_000:,.2f} ha"
        if area_m2 >= 5000
        else f"{area_m2:,.{0 if area_m2 >= 1000 else 1 if area_m2 >= 100 else 2}f} m²"
    )


def _format_duration(duration_s: float) -> str:
    minutes = round(duration_s / 60)
    return f"{duration_s:.1f} s" if duration_s < 120 else f"{minutes // 60} h {minutes % 60} min".removeprefix("0 h ")
