"""Stores the other sections' totals, so that a restart keeps those of a section that is offline."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sprayerd.cluster.section_status import SectionStatus
from sprayerd.config.cab import BoomConfig
from sprayerd.files import get_state_directory, write_atomically


class ClusterState(BaseModel):
    version: Literal[1] = 1
    job_id: str  # of the local daemon; the state applies only to that job
    sections: list[SectionStatus]  # last received status of each other section
    retired_totals: dict[str, dict[str, float]] = {}
    ended_outages_m2: dict[str, float]  # by section name
    ongoing_outages_m2: dict[str, float]


def get_state_path(config: BoomConfig, cab_job_id: str) -> Path:
    name = f"boom-{config.name}-{config.sections.index(config.section) + 1}.json"
    return get_state_directory() / (f"checkpoints/{cab_job_id}-{name}" if cab_job_id else name)


def load_cluster_state(path: Path, job_id: str) -> ClusterState | None:
    """Return None if the file is missing, is damaged, or belongs to another job."""
    try:
        state = ClusterState.model_validate_json(path.read_bytes())
    except OSError, ValueError:
        return None
    return state if state.job_id == job_id else None


def save_cluster_state(path: Path, state: ClusterState) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(state.model_dump_json(), "utf-8")
