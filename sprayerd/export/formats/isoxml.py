"""Writes the as-applied map as ISO 11783-10 task data, version 4.3: a time log of each nozzle's rate, in a zip file."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import batched, count
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from sprayerd.core.geofence.zones import Shape
from sprayerd.errors import SprayerError
from sprayerd.export.job_summary import list_warnings, sum_totals
from sprayerd.export.output_files import ISOXML_COMMENT
from sprayerd.export.section_recording import SectionRecording, read_sections
from sprayerd.recording.reader import RecordingReader

LOG_INTERVAL_S = 0.5
MIN_INTERVAL_M = 0.02  # at a standstill there is no rate
MAX_NOZZLES_PER_LOG = 250  # a record indexes its values with one byte
MAX_DESIGNATOR_LENGTH = 32
SECONDS_PER_DAY, DAYS_BEFORE_1980 = 86_400, 3652
MM3_PER_L = 1e6
# Data dictionary identifiers of ISO 11783-11.
ACTUAL_VOLUME_PER_AREA, WORKING_WIDTH, TOTAL_VOLUME, TOTAL_AREA = "0002", "0043", "0050", "0074"
OFFSET_AHEAD, OFFSET_RIGHT, WORK_STATE = "0086", "0087", "008D"
DEVICE_ELEMENT, SECTION_ELEMENT, NAVIGATION_ELEMENT = 1, 4, 7
EFFECTIVE_TIME, COMPLETED_TASK, GNSS_FIX = 4, 4, 1
SPRAYER_NAME = 0xA00C8400_00000000  # self-configurable, agricultural, sprayer; no manufacturer code


def write_isoxml(
    recordings: Sequence[RecordingReader], path: Path, diary: Mapping[str, Any] | None = None
) -> tuple[int, list[str]]:
    """Return the number of logged records and the warnings. `diary` names the field, operator and product."""
    all_sections, diary = read_sections(recordings), diary or {}
    sections = [section for section in all_sections if section.trajectory.projection]
    if not sections or any(len(section.time_series.sprayed) for section in all_sections if section not in sections):
        raise SprayerError("ISOXML needs positions, and a recording of this job has no GNSS track")
    if not all(nozzle.flow_lps for section in sections for nozzle in section.nozzles):
        raise SprayerError("ISOXML logs the rate, which needs nozzles.flow_lpm")
    root = Element(
        "ISO11783_TaskData",
        VersionMajor="4",
        VersionMinor="3",
        ManagementSoftwareManufacturer="sprayerd",
        ManagementSoftwareVersion=version("sprayerd"),
        DataTransferOrigin="2",
    )
    task, element_numbers, record_count = _add_task(root, all_sections, diary), count(1), 0
    groups = [
        (section, indices)
        for section in sections
        for indices in batched(range(len(section.nozzles)), MAX_NOZZLES_PER_LOG, strict=False)
    ]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = ISOXML_COMMENT
        for number, (section, indices) in enumerate(groups, 1):
            element_ids = [f"DET-{next(element_numbers)}" for _ in range(len(indices) + 2)]
            _add_device(root, number, element_ids, section, indices)
            _add_element(task, "DAN", A=f"{SPRAYER_NAME + number:016X}", C=f"DVC-{number}")
            _add_element(task, "TLG", A=f"TLG{number:05}", C=1)
            header = _add_element(None, "TIM", A="", D=EFFECTIVE_TIME)
            _add_element(header, "PTN", A="", B="", D="")
            _add_element(header, "DLV", A=WORK_STATE, B="", C=element_ids[0])
            for element_id in element_ids[2:]:
                _add_element(header, "DLV", A=ACTUAL_VOLUME_PER_AREA, B="", C=element_id)
            records = _build_records(section, indices)
            archive.writestr(f"TASKDATA/TLG{number:05}.XML", _serialize(header))
            archive.writestr(f"TASKDATA/TLG{number:05}.BIN", records.tobytes())
            record_count += len(records)
        archive.writestr("TASKDATA/TASKDATA.XML", _serialize(root))
    return record_count, list_warnings(all_sections)


def _add_element(parent: Element | None, tag: str, **attributes: object) -> Element:
    """An attribute of None is left out."""
    texts = {name: str(value) for name, value in attributes.items() if value is not None}
    return Element(tag, texts) if parent is None else SubElement(parent, tag, texts)


def _serialize(element: Element) -> bytes:
    indent(element)
    return bytes(tostring(element, "UTF-8", xml_declaration=True))


def _to_designator(text: str) -> str:
    return re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)[:MAX_DESIGNATOR_LENGTH]


def _format_time(unix_s: float) -> str:
    return datetime.fromtimestamp(round(unix_s), UTC).isoformat()


def _add_task(root: Element, sections: Sequence[SectionRecording], diary: Mapping[str, Any]) -> Element:
    runs, totals = [section.time_series for section in sections], sum_totals(sections)
    name, zones = diary.get("name") or runs[-1].job.name or "Spraying job", runs[-1].job.rig.zones
    area_m2 = round(10_000 * (diary.get("field_area_ha") or 0) or totals.covered_m2)
    partfield = _add_element(root, "PFD", A="PFD-1", C=_to_designator(diary.get("field_name") or name), D=area_m2)
    for shape in zones.boundaries if zones else ():
        _add_polygon(partfield, shape)
    worker_id = "WKR-1" if diary.get("operator") else None
    if worker_id:
        _add_element(root, "WKR", A=worker_id, B=_to_designator(diary["operator"]))
    task = _add_element(root, "TSK", A="TSK-1", B=_to_designator(name), E="PFD-1", F=worker_id, G=COMPLETED_TASK)
    if diary.get("product"):
        _add_element(root, "PDT", A="PDT-1", B=_to_designator(diary["product"]["name"]))
        _add_element(task, "PAN", A="PDT-1")
    start_unix_s = min(run.run_start.start_s + run.unix_offset_s for run in runs)
    end_unix_s = max(run.end_s + run.unix_offset_s for run in runs)
    interval = _add_element(task, "TIM", A=_format_time(start_unix_s), B=_format_time(end_unix_s), D=EFFECTIVE_TIME)
    for identifier, value in ((TOTAL_VOLUME, totals.litres), (TOTAL_AREA, totals.covered_m2)):
        _add_element(interval, "DLV", A=identifier, B=round(value), C="DET-1")
    return task


def _add_polygon(partfield: Element, shape: Shape) -> None:
    polygon = _add_element(partfield, "PLN", A=1)
    for ring in (shape.outline, *shape.holes):
        line = _add_element(polygon, "LSG", A=1 if ring is shape.outline else 2)
        for longitude, latitude in ring if ring[0] == ring[-1] else (*ring, ring[0]):
            _add_element(line, "PNT", A=2, C=f"{latitude:.9f}", D=f"{longitude:.9f}")


def _add_device(
    root: Element, number: int, element_ids: Sequence[str], section: SectionRecording, indices: Sequence[int]
) -> None:
    """The logged position is that of the nozzle line's centre, and each nozzle is a section."""
    device = _add_element(
        root,
        "DVC",
        A=f"DVC-{number}",
        B=_to_designator(f"sprayerd {section.time_series.job.section}".strip()),
        D=f"{SPRAYER_NAME + number:016X}",
        F=b"sprayer".hex().upper(),
        G="FF000000006E65",  # metric units, English
    )
    object_ids = count(len(element_ids) + 1)
    data_ids = {}
    for identifier in (WORK_STATE, TOTAL_VOLUME, TOTAL_AREA, ACTUAL_VOLUME_PER_AREA):
        data_ids[identifier] = next(object_ids)
        is_total = identifier in (TOTAL_VOLUME, TOTAL_AREA)
        _add_element(device, "DPD", A=data_ids[identifier], B=identifier, C=1, D=16 if is_total else 1)

    def add_device_element(index: int, kind: int, name: str, data: Sequence[str], lengths_m: dict[str, float]) -> None:
        element = _add_element(
            device, "DET", A=element_ids[index], B=index + 1, C=kind, D=name, E=index, F=min(index, 1)
        )
        for identifier in data:
            _add_element(element, "DOR", A=data_ids[identifier])
        for identifier, length_m in lengths_m.items():
            _add_element(device, "DPT", A=(object_id := next(object_ids)), B=identifier, C=round(1000 * length_m))
            _add_element(element, "DOR", A=object_id)

    add_device_element(0, DEVICE_ELEMENT, "Sprayer", (WORK_STATE, TOTAL_VOLUME, TOTAL_AREA), {})
    add_device_element(1, NAVIGATION_ELEMENT, "Centre of the boom", (), {OFFSET_AHEAD: 0, OFFSET_RIGHT: 0})
    for element_index, index in enumerate(indices, 2):
        nozzle = section.nozzles[index]
        lengths_m = {OFFSET_AHEAD: nozzle.ahead_m, OFFSET_RIGHT: nozzle.right_m, WORKING_WIDTH: nozzle.width_m}
        add_device_element(element_index, SECTION_ELEMENT, f"Nozzle {index + 1}", (ACTUAL_VOLUME_PER_AREA,), lengths_m)


def _build_records(section: SectionRecording, indices: Sequence[int]) -> np.ndarray:
    """A record's rates are the means over the ground from its position to the next record's."""
    time_series, trajectory, sprayed = section.time_series, section.trajectory, section.time_series.sprayed
    assert trajectory.projection
    times_s = np.arange(time_series.run_start.start_s, time_series.end_s + 2 * LOG_INTERVAL_S, LOG_INTERVAL_S)
    value_type = np.dtype([("index", "u1"), ("value", "<i4")])
    fields: list[Any] = [
        ("ms", "<u4"),
        ("day", "<u2"),
        ("north", "<i4"),
        ("east", "<i4"),
        ("status", "u1"),
        ("count", "u1"),
    ]
    records = np.zeros(len(times_s), [*fields, ("values", value_type, len(indices) + 1)])
    days, seconds = np.divmod(times_s + time_series.unix_offset_s, SECONDS_PER_DAY)
    records["day"], records["ms"] = np.maximum(days - DAYS_BEFORE_1980, 0), 1000 * seconds
    latitudes, longitudes = trajectory.projection.to_degrees(trajectory.to_map(times_s, 0j)[:, 0])
    records["north"], records["east"] = np.rint(1e7 * latitudes), np.rint(1e7 * longitudes)
    records["status"], records["count"] = GNSS_FIX, len(indices) + 1
    records["values"]["index"] = np.arange(len(indices) + 1)
    values = records["values"]["value"]
    for start_s, end_s in section.find_state_intervals(lambda state: state.armed):
        values[(times_s + LOG_INTERVAL_S > start_s) & (times_s < end_s + LOG_INTERVAL_S), 0] = 1
    for column, index in enumerate(indices, 1):
        nozzle, rows = section.nozzles[index], sprayed[sprayed[:, 0] == index]
        if len(rows):
            cumulative_l = np.append(0, rows[:, 3].cumsum()).repeat(2)[1:-1]
            litres = np.diff(np.interp(times_s, np.maximum.accumulate(rows[:, 1:3].ravel()), cumulative_l))
            lengths_m = np.abs(np.diff(trajectory.get_travel_m(times_s, nozzle.right_m)))
            rates = MM3_PER_L * litres / (nozzle.width_m * np.maximum(lengths_m, MIN_INTERVAL_M))
            values[:-1, column] = np.rint(rates * (lengths_m >= MIN_INTERVAL_M))
    return records
