"""Prepares a run of one job: its rig, controller, checkpoint and recorder. It blocks, so never call it while armed."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import structlog

from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, FaultChange, Inputs, Sections
from sprayerd.core.faults import Fault
from sprayerd.core.rig import Rig
from sprayerd.daemon.state_store import StateStore
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import JobContext, RecorderFactory, format_job_signature
from sprayerd.jobs.database import JobDatabase
from sprayerd.jobs.documents import Document, FieldShapes, Job, JobProgress, Selection
from sprayerd.jobs.job_rig import apply_job
from sprayerd.jobs.map_store import MapStore
from sprayerd.pipeline.observer import Observer

log = structlog.get_logger()
# Takes the configuration, rig, path, job ID and run index. Returns the factory and the path that it records to.
RecorderBuilder = Callable[[Config, Rig, Path | None, str, int], tuple[RecorderFactory, Path] | None]


class PreparedRun(NamedTuple):
    config: Config
    controller: Controller
    state_store: StateStore
    open_recorder: RecorderFactory | None
    context: JobContext
    dosed_tiles: tuple[tuple[int, int, bytes], ...]


class ExternalState(Observer):
    """The wired inputs, section control and reported faults. A new controller needs them: only changes are sent."""

    def __init__(self) -> None:
        self._inputs: dict[str, bool] = {}
        self._sections: list[Sections] = []  # the last one, if any
        self._faults: dict[tuple[Fault, int | None], FaultChange] = {}

    def on_step(self, event: Event, controller: Controller) -> None:
        if isinstance(event, Inputs):
            self._inputs |= {name: on for name, on in vars(event).items() if isinstance(on, bool)}
        elif isinstance(event, Sections):
            self._sections = [event]
        elif isinstance(event, FaultChange) and event.fault not in (Fault.LEASE_LAPSED, Fault.JOB_NOT_LOADED):
            self._faults[event.fault, event.subject] = event

    def list_events(self) -> list[Event]:
        active_faults = [change for change in self._faults.values() if change.active]
        return [Inputs(0.0, **self._inputs), *self._sections, *active_faults]


class JobLoader:
    def __init__(
        self, config: Config, build_recorder: RecorderBuilder, record_path: Path | None, *, starts_armed: bool
    ) -> None:
        """`record_path` and `starts_armed` apply to the first run only."""
        self._config, self._build_recorder = config, build_recorder
        self._record_path, self._starts_armed = record_path, starts_armed
        self._database = JobDatabase()
        owner = f"boom {config.boom.name}".encode() if config.boom else bytes(config.path.resolve())
        self._selection_id = hashlib.sha256(owner).hexdigest()[:12]

    def read_selected_job_id(self) -> str | None:
        selection, _ = self._read_document(Selection, self._selection_id)
        return selection.job_id if selection else None

    def prepare_run(self, job_id: str | None, configured_rig: Rig, check_job: Callable[[Config], None]) -> PreparedRun:
        """A `job_id` of None is the configuration's job. `check_job` raises SprayerError for the wrong detector."""
        config, rig, signature, progress = self._config, configured_rig, "", None
        if job_id:
            job, _ = self._read_document(Job, job_id)
            shapes, shapes_revision = self._read_document(FieldShapes, (job and job.field_id) or "")
            if not (job and shapes):
                raise SprayerError(f"job {job_id}, or its field, is not in {self._database.path}")
            config, rig = apply_job(config, rig.zones, job, shapes)
            check_job(config)
            signature = format_job_signature(job_id, shapes_revision)
            progress = self._read_document(JobProgress, job_id)[0] or JobProgress(id=job_id)
        controller, store = Controller(rig), StateStore(config, starts_armed=self._starts_armed, progress=progress)
        try:
            dosed_tiles = MapStore().read_dosed_tiles(store.job_id)
        except SprayerError as error:  # the service process reports it as a fault
            log.warning("the overlap shut-off does not know the job's earlier runs", cause=str(error))
            dosed_tiles = ()
        recorder = self._build_recorder(config, rig, self._record_path, store.job_id, store.run_index)
        self._record_path, self._starts_armed = None, False
        configured_job = self._config.job
        open_recorder, recording_path = recorder or (None, None)
        context = JobContext(
            store.job_id,
            store.run_index,
            signature,
            self._selection_id,
            recording_path,
            rig.zones,
            *((configured_job.growing, configured_job.target_l_ha) if configured_job else ()),
        )
        return PreparedRun(config, controller, store, open_recorder, context, dosed_tiles)

    def _read_document[DocumentT: Document](
        self, document_type: type[DocumentT], document_id: str
    ) -> tuple[DocumentT | None, str]:
        stored = self._database.read_document(document_type.kind, document_id)
        return (stored.decode(document_type), stored.revision) if stored else (None, "")
