"""`sprayerd check`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, AsJson, ConfigPath
from sprayerd.core.faults import FAULT_TABLE, Fault
from sprayerd.core.geofence.zones import MAX_ANTENNA_AHEAD_M, MAX_ANTENNA_BEHIND_M, Zones

app = typer.Typer()


@app.command("check", rich_help_panel="Get started")
def check_configuration(
    path: ConfigPath = DEFAULT_CONFIG,
    image_path: Annotated[
        Path | None, typer.Option("--picture", help="Also draw the layout into this image file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a configuration, draw the cameras against the nozzles, and work out the top speed. No valve moves."""
    from sprayerd.cli.output import create_image_writer
    from sprayerd.commissioning.config_check import check_config, format_report, format_uncalibrated
    from sprayerd.commissioning.field_check import check_field_familiarity
    from sprayerd.commissioning.measured_values import find_uncalibrated
    from sprayerd.commissioning.plan_view import render_plan_image, render_plan_text
    from sprayerd.config.file import load_config_file

    write_image = create_image_writer(image_path) if image_path else None
    config = load_config_file(path)
    report = check_config(config)
    if report.rig.zones and not report.rig.antenna.is_measured:
        report.warnings.append(
            f"gnss.ahead_m is not set, so nozzles close {MAX_ANTENNA_BEHIND_M:g} m before each zone and open "
            f"{MAX_ANTENNA_AHEAD_M:g} m after it. Measure the antenna's offset from the nozzle line."
        )
    if (is_familiar := check_field_familiarity(config, report.rig)) is False:
        fault = FAULT_TABLE[Fault.UNFAMILIAR_FIELD]
        report.warnings.append(f"{fault.text} (fault={Fault.UNFAMILIAR_FIELD}). {fault.remedy}")
    zone_summary = _summarize_zones(report.rig.zones) if report.rig.zones else None
    uncalibrated = find_uncalibrated(config)
    if write_image:
        write_image(render_plan_image(report))
    if as_json:
        dose = report.dose
        fields = {
            "uncovered_nozzles": report.uncovered_nozzles,
            "top_speed_kmh": 3.6 * report.top_speed_mps if report.top_speed_mps < math.inf else None,
            "dose_window_kmh": [3.6 * dose.min_speed_mps, 3.6 * dose.max_speed_mps] if dose else None,
            "look_ms": [1000 * time_s for time_s in report.processing_times_s],
            "provider": report.provider,
            "zones": zone_summary,
            "field_is_familiar": is_familiar,
            "uncalibrated": uncalibrated,
            "warnings": report.warnings,
        }
        print(json.dumps(fields))
    else:
        zone_lines = (
            ["Zones: " + ", ".join(f"{key} {count}" for key, count in zone_summary.items())] if zone_summary else []
        )
        field_lines = ["Field: the video is like the model's training images"] if is_familiar else []
        print(render_plan_text(report), "", *zone_lines, *field_lines, *format_report(config, report), sep="\n")
        print(format_uncalibrated(uncalibrated))


def _summarize_zones(zones: Zones) -> dict[str, int]:
    return {
        "fields": len(zones.boundaries),
        "exclusions": len({hole for shape in zones.boundaries for hole in shape.holes}),
        "no_spray": len(zones.no_spray),
    }
