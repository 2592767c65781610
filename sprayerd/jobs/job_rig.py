"""Applies a cab job to the configuration and the rig."""

from dataclasses import replace

from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.config.zone_files.reader import combine_zones
from sprayerd.core.geofence.zones import Zones
from sprayerd.core.rig import Rig
from sprayerd.jobs.documents import FieldShapes, Job


def apply_job(config: Config, configured_zones: Zones | None, job: Job, shapes: FieldShapes) -> tuple[Config, Rig]:
    """Raise SprayerError if the job is not safe on this sprayer."""
    product, table = job.product, config.job.model_dump(exclude_none=True) if config.job else {}
    assert product
    table |= {"name": job.name, "growing": job.growing, "selective": product.selective}
    if product.rate_l_ha:
        table |= {"target_l_ha": product.rate_l_ha, "allowed_l_ha": (product.min_l_ha, product.max_l_ha)}
    if job.rate_l_ha:
        table["target_l_ha"] = job.rate_l_ha
    job_config = config.with_job(table)
    zones = combine_zones(
        config.zones,
        config.drivers,
        configured_zones,
        tuple(boundary.shape for boundary in shapes.boundaries),
        tuple(zone.shape for zone in shapes.no_spray),
        product.buffer_m,
    )
    rig = build_rig(job_config.model_copy(update={"zones": None}))
    return job_config, replace(rig, zones=zones, rules=replace(rig.rules, overlap_retention_s=0.0))
