import base64
import signal
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.cli.main import app
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, ModelInfo
from sprayerd.detectors.model.writer import write_model
from sprayerd.simulation.drive import Drive, build_triangle_speed_profile
from tests.detectors.graphs import parse_graph


@pytest.fixture(scope="session")
def sprayerd():
    """Run a command in this process. A SprayerError propagates."""

    def run_command(*arguments):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def recorded_job(tmp_path_factory):
    """A completed simulated job on a curved path, and its recording. Tests must not mutate either."""
    values = build_boom_tables(
        gnss={"ahead_m": 2.5, "right_m": 0.3},
        nozzles={"behind_axle_m": 1.5, "flow_lpm": 1.2},
        job={"name": "Pré du 100% haut", "growing": "fallow"},
    )
    job = SimulatedJob(
        Drive(build_triangle_speed_profile(2, 3.5, 6, 12), 12, ((0, 0), (3, 0), (5, 8), (8, 8), (10, 0)), 1.5), values
    )
    path = tmp_path_factory.mktemp("recorded") / "job.mcap"
    job.totals = job.run(path).coverage.totals
    return job, path


CLASSES = {"Soy": "protect", "thistle": "spray", "dock": "spray"}


def build_colour_graph(gain=0.1):
    """Blue is soy, green is thistle and red is dock; black is soil."""
    return parse_graph(
        "(uint8[1, h, w, 4] image) => (float[1, 4, y, x] probability)",
        """pixels = Cast<to = 1>(image) mixed = MatMul(pixels, weights) planes = Transpose<perm = [0, 3, 1, 2]>(mixed)
        logits = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(planes)
        probability = Softmax<axis = 1>(logits)""",
        weights=[[0, gain, 0, 0], [0, 0, gain, 0], [0, 0, 0, gain], [gain / 2, 0, 0, 0]],
    )


@pytest.fixture
def colour_model(tmp_path):
    def write_colour_model(gain=0.1, cpu_gain=None, **info):
        extra_metadata = cpu_gain and {
            CPU_GRAPH_KEY: base64.b64encode(build_colour_graph(cpu_gain).SerializeToString()).decode()
        }
        path = tmp_path / "colours.onnx"
        write_model(
            build_colour_graph(gain), ModelInfo(**{"method": "dense", "classes": CLASSES, **info}), path, extra_metadata
        )
        return path

    return write_colour_model


settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The directory of public data sets, a sibling of the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the data directory is not beside the checkout")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _state_directory(tmp_path_factory):
    """Redirect XDG_STATE_HOME, so that daemons write no state to the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
