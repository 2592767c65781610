"""A job's totals over all its sections and runs, and warnings about missing data."""

from collections.abc import Sequence

from sprayerd.core.coverage.totals import MIN_UNMEASURED_S, CoverageClass, CoverageTotals
from sprayerd.export.missed import find_section_outages
from sprayerd.export.section_recording import SectionRecording

MIN_SHORTFALL_FRACTION = 0.005


def sum_totals(sections: Sequence[SectionRecording]) -> CoverageTotals:
    """Sum the coverage trackers' totals and the areas of section outages."""
    totals = CoverageTotals.from_sum(*(_get_last_totals(runs) for runs in _group_runs(sections)))
    for _, outages in find_section_outages(sections):
        totals.add_area(CoverageClass.FAULTED, sum(outage.area_m2 or 0.0 for outage in outages))
    return totals


def list_warnings(sections: Sequence[SectionRecording]) -> list[str]:
    warnings = [warning for section in sections for warning in section.warnings]
    for runs in _group_runs(sections):
        warnings += _list_run_warnings(runs)
    recorded_names = {section.time_series.job.section for section in sections}
    for name in dict.fromkeys(name for section in sections for name in section.time_series.job.sections):
        if name not in recorded_names:
            warnings.append(
                f"no recording of section {name} was given, so its spray is in neither the map nor the totals"
            )
    for _, outages in find_section_outages(sections):
        if distance_m := sum(outage.distance_m for outage in outages if outage.area_m2 is None):
            warnings.append(
                f"section {outages[0].section} did not answer for {distance_m:.0f} m; "
                "its width is unknown, so that strip is in neither the map nor the totals"
            )
    return warnings


def _group_runs(sections: Sequence[SectionRecording]) -> list[list[SectionRecording]]:
    """Return the runs of each daemon's job, in order."""
    groups: dict[object, list[SectionRecording]] = {}
    for section in sorted(sections, key=lambda section: section.time_series.job.run_index):
        job = section.time_series.job  # the sections of a boom share a cab job's ID
        groups.setdefault((job.job_id, job.section) if job.job_id else section, []).append(section)
    return list(groups.values())


def _get_last_totals(runs: Sequence[SectionRecording]) -> dict[str, float]:
    """Each run's totals include those of the runs before it."""
    return next((run.time_series.totals for run in reversed(runs) if run.time_series.totals), {})


def _list_run_warnings(runs: Sequence[SectionRecording]) -> list[str]:
    totals, name, warnings = (
        CoverageTotals.from_sum(_get_last_totals(runs)),
        runs[-1].time_series.recording.path.name,
        [],
    )
    indices = {run.time_series.job.run_index for run in runs}
    if missing_runs := [str(index + 1) for index in range(max(indices)) if index not in indices]:
        warnings.append(
            f"{name} continues a job after a restart, and the recording of run {', '.join(missing_runs)} is missing"
        )
    mapped_l, mapped_m2 = sum(run.time_series.sprayed[:, 3:5].sum(axis=0) for run in runs)  # type: ignore[misc]
    if totals.sprayed_m2 - mapped_m2 > MIN_SHORTFALL_FRACTION * totals.sprayed_m2 + 1e-4:
        litres = f" and {totals.litres - mapped_l:.3f} L" if totals.litres else ""
        warnings.append(
            f"the totals of {name} hold {totals.sprayed_m2 - mapped_m2:.2f} m² sprayed{litres} that the map lacks"
        )
    if totals.unmeasured_s >= MIN_UNMEASURED_S:
        warnings.append(
            f"for {totals.unmeasured_s:.0f} s of {name} nothing was sprayed and no speed or position was known; "
            "ground driven then is in neither the map nor the totals"
        )
    return warnings
