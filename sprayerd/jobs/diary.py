"""A job's entry in the spray diary, as JSON and as a row of CSV."""

import csv
import io
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.files import escape_formula
from sprayerd.jobs.documents import ConfiguredJob, Job, JobProgress
from sprayerd.jobs.tank_mix import M2_PER_HA

DiaryEntry = dict[str, Any]
CSV_COLUMNS = (
    *("id", "name", "state", "field_name", "field_area_ha", "latitude", "longitude", "growing", "crop", "operator"),
    *("product", "registration", "active_ingredient", "dose_per_ha", "dose_unit", "rate_l_ha", "applied_l_ha"),
    *("started_at", "ended_at", "spraying_s", "covered_ha", "sprayed_ha", "missed_ha", "litres", "product_used"),
    *("saved_pct", "refills", "wind_kmh", "wind_direction", "temperature_c", "humidity_pct", "conditions", "notes"),
)


def get_concentration(job: Job) -> float | None:
    """Return the product in each litre of mix. The tank is mixed for the job's rate, whatever is set later."""
    return (
        job.product.dose_per_ha / job.rate_l_ha if job.product and job.product.dose_per_ha and job.rate_l_ha else None
    )


def build_diary_entry(job: Job, progress: JobProgress, *, is_loaded: bool, has_flow_rate: bool) -> DiaryEntry:
    totals, concentration = CoverageTotals.from_sum(progress.totals), get_concentration(job)
    is_configured, state = isinstance(job, ConfiguredJob), job.state
    if state == "running" and not is_loaded:
        state = "finished" if is_configured else "paused"
    applied_l = max(0.0, totals.litres - totals.primed_litres)  # a flush is water
    full_rate_l = applied_l - totals.blanket_litres
    full_rate_ha = (totals.sprayed_m2 - totals.blanket_m2) / M2_PER_HA

    def format_time(unix_s: float | None) -> str | None:
        if unix_s is None:
            return None
        return (
            datetime.fromtimestamp(unix_s, UTC).astimezone(_find_timezone(job.timezone)).isoformat(timespec="seconds")
        )

    entry: DiaryEntry = msgspec.to_builtins(job)
    return entry | {
        "state": state,
        "source": "configuration" if is_configured else "cab",
        "started_at": format_time(progress.start_unix_s),
        "ended_at": format_time(progress.end_unix_s),
        "spraying_s": progress.spraying_s,
        "latitude": progress.latitude,
        "longitude": progress.longitude,
        "refills": [
            {
                "at": format_time(refill.unix_s),
                "level_l": refill.level_l,
                "added_l": None if refill.previous_l is None else refill.level_l - refill.previous_l,
            }
            for refill in progress.refills
        ],
        "covered_ha": totals.covered_m2 / M2_PER_HA,
        "sprayed_ha": totals.sprayed_m2 / M2_PER_HA,
        "missed_ha": totals.missed_m2 / M2_PER_HA,
        "litres": totals.litres if has_flow_rate else None,
        "applied_l_ha": full_rate_l / full_rate_ha if has_flow_rate and full_rate_ha > 1e-6 else None,
        "product_used": applied_l * concentration if concentration else None,
        "saved_pct": totals.saved_pct,
        "has_recording": bool(progress.recording_paths),
    }


def format_diary_csv(entries: Iterable[DiaryEntry]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(CSV_COLUMNS)
    for entry in entries:
        product = entry["product"] or {}
        refills = "; ".join(f"{refill['at']} to {refill['level_l']:g} L" for refill in entry["refills"])
        row = product | entry | entry["weather"] | {"product": product.get("name"), "refills": refills}
        writer.writerow(_format_cell(row.get(column)) for column in CSV_COLUMNS)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel assumes a legacy code page


def _find_timezone(name: str) -> ZoneInfo | None:
    """Return None, for the computer's zone, if its database lacks the one that the phone named."""
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        return None


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").removesuffix(".")
    return escape_formula(value) if isinstance(value, str) else value
