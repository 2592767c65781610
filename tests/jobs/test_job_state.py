"""What a job changes in the rig, what it inherits from the previous one, and its row in the diary."""

import pytest

from hil.bench.overlap import build_overlap_job
from sprayerd.core.controller import Controller
from sprayerd.core.events import OperatorCommand, Sections
from sprayerd.daemon.job_loader import ExternalState
from sprayerd.daemon.state_store import StateStore
from sprayerd.jobs.diary import build_diary_entry
from sprayerd.jobs.documents import FieldShapes, Job, JobProgress, Product
from sprayerd.jobs.job_rig import apply_job

PRODUCT = Product(id="b", name="Glyphosate", dose_per_ha=2)


def test_a_flush_is_not_product_used():
    job = Job(id="a", name="North", product=PRODUCT, rate_l_ha=100)
    progress = JobProgress(id="a", totals={"litres": 130, "primed_litres": 30, "sprayed_m2": 10_000})
    entry = build_diary_entry(job, progress, is_loaded=True, has_flow_rate=True)
    assert (entry["litres"], entry["applied_l_ha"], entry["product_used"]) == pytest.approx((130, 100, 2))


def test_a_cab_job_retains_its_dosed_ground():
    job = Job(id="a", name="North", product=PRODUCT, growing="fallow")
    _, rig = apply_job(build_overlap_job().config, None, job, FieldShapes(id="c"))
    assert rig.rules.overlap_retention_s == 0


def test_the_operators_switches_and_section_control_are_independent_across_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))
    job, external_state = build_overlap_job(), ExternalState()
    controller, store = Controller(job.rig), StateStore(job.config, starts_armed=False)
    store.end_restore()
    for event in (
        OperatorCommand(0.0, "switch_off", nozzles=(0,)),
        Sections(0.0, frozenset({1, 2})),
        OperatorCommand(0.0, "switch_on", nozzles=(1,)),
    ):
        controller.step(event)
        for observer in (store, external_state):
            observer.on_step(event, controller)
    assert controller.plan.permits.section_off == {0, 1, 2}

    controller, next_store = Controller(job.rig), StateStore(job.config, starts_armed=False)
    for event in [*external_state.list_events(), *next_store.continue_from(store)]:
        controller.step(event)
    assert controller.plan.permits.section_off == {0, 1, 2}
    assert controller.step(Sections(controller.now_s, frozenset())).permits.section_off == {0}
