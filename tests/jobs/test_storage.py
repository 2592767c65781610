"""The catalog and the map store, on real SQLite files."""

import asyncio
import io
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from hil.bench.overlap import build_overlap_job, count_doses, generate_random_points
from sprayerd.core.events import GroundCovered, OperatorCommand
from sprayerd.core.overlap.swath import QUALITY_BITS, GroundClass, Patch, Swath, to_pixels
from sprayerd.core.overlap.tile_raster import TileRaster
from sprayerd.errors import SprayerError
from sprayerd.jobs.catalog import Catalog
from sprayerd.jobs.documents import FarmField, JobProgress, Product
from sprayerd.jobs.map_store import COLOURS, MapStore
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.recording.reader import RecordingReader
from sprayerd.replay.recording_replay import RecordingReplay
from sprayerd.simulation.drive import Drive


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))


def test_sections_converge_on_the_latest_edit_of_each_document(tmp_path, monkeypatch):
    async def open_catalog(name):
        monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / name))
        await (catalog := Catalog()).load()
        return catalog

    async def synchronize_catalogs(*catalogs):
        while catalogs[0].shared_digest != catalogs[1].shared_digest:
            for receiver, sender in (catalogs, catalogs[::-1]):
                await receiver.merge(await sender.read_newer(receiver.list_shared_revisions(), max_bytes=1))

    async def edit_and_reopen():
        left, right = await open_catalog("left"), await open_catalog("right")
        await left.save(FarmField(id="a", name="North"), Product(id="b", name="Old"), JobProgress(id="c"))
        await synchronize_catalogs(left, right)
        await right.save(Product(id="b", name="New"))
        await left.save(deleted=[("field", "a")])
        await synchronize_catalogs(left, right)
        return await open_catalog("left"), await open_catalog("right")

    left, right = asyncio.run(edit_and_reopen())
    for catalog in (left, right):
        assert (catalog.list_documents(FarmField), catalog.list_documents(Product)) == (
            [],
            [Product(id="b", name="New")],
        )
    assert left.list_documents(JobProgress) and not right.list_documents(JobProgress)


def test_a_newer_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(SprayerError, match="has format 2"):
        asyncio.run(Catalog().load())


def test_a_narrow_missed_strip_shows_at_a_coarse_zoom_until_it_is_sprayed():
    store, origin_px = MapStore(), 2**28
    corners = tuple((origin_px + x, origin_px + y) for y in (0, 256) for x in (0, 256))

    def read_colours():
        pixels = np.asarray(Image.open(io.BytesIO(store.render_tile("job", 16, 2**15, 2**15))))
        assert pixels[:8, :8, 3].min() > 250 and pixels[9:, 9:, 3].max() == 0
        return pixels[4, :8, :3].astype(int)

    def find_nearest_class(rgb):
        return min(COLOURS, key=lambda name: np.abs(rgb - list(bytes.fromhex(COLOURS[name][1:]))).sum())

    store.paint_swaths("job", [Swath(corners, 9, (Patch(GroundClass.MISSED, 0.55, 0.57, 0, 1),))])
    assert list(map(find_nearest_class, read_colours())) == ["clean"] * 4 + ["missed"] + ["clean"] * 3
    store.paint_swaths("job", [Swath(corners, 9, (Patch(GroundClass.SPRAYED, 0, 1, 0, 1),))])
    assert set(map(find_nearest_class, read_colours())) == {"sprayed"}
    assert store.render_tile("other job", 16, 2**15, 2**15) is None


class SwathCollector(Observer):
    def __init__(self):
        self.swaths = []

    def on_step(self, event, controller):
        self.swaths += controller.overlap.swaths


def test_ground_missed_with_no_speed_is_mapped():
    job, collector, raster = build_overlap_job(no_speed_s=(2.5, 4.5)), SwathCollector(), TileRaster()
    job.drive = Drive([(0, 3.0)], 7.0)
    job.run_with_observers([collector])
    for swath in collector.swaths:
        raster.paint(*swath.rasterize())
    longitudes, latitudes = job.to_degrees(np.array([1, 5, 10.5, 12.5, 16, 20.0]), np.full(6, -2.8))
    classes = raster.sample(to_pixels(latitudes, longitudes)) >> QUALITY_BITS
    assert classes.tolist() == [GroundClass.SPRAYED] * 2 + [GroundClass.MISSED] * 2 + [GroundClass.SPRAYED] * 2


def test_the_shutoff_persists_across_a_restart_and_replays_exactly(tmp_path):
    first_run, collector = build_overlap_job(), SwathCollector()
    first_run.drive = Drive([(0, 3.0)], 4.0)
    first_run.run_with_observers([collector])
    MapStore().paint_swaths("job", collector.swaths)
    restored = GroundCovered(0.0, tiles=MapStore().read_dosed_tiles("job"))
    second_run = build_overlap_job(events=(restored, OperatorCommand(0.0, "start")))
    second_run.drive = Drive([(0, 3.0)], 6.0)
    second_run.run(tmp_path / "job.mcap")
    assert count_doses(second_run, generate_random_points((6, 10.5), (-2.4, 2.4))).max() == 0
    assert count_doses(second_run, generate_random_points((12, 17), (-2.9, 2.9))).min() == 1
    recording, pulses = RecordingReader(tmp_path / "job.mcap"), []
    RecordingReplay(recording, recording.job.rig).run([PulseObserver(pulses.append)])
    assert pulses == second_run.pulses
