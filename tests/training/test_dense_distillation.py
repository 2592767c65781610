import signal
from collections import Counter

import numpy as np
import pytest

from sprayerd.errors import SprayerError
from tests.detectors import harness
from tests.detectors.harness import run_cli, run_cli_json

torch = pytest.importorskip("torch")

from sprayerd.training import loop  # noqa: E402
from sprayerd.training.dense import distillation  # noqa: E402
from sprayerd.training.dense.near_duplicates import count_near_duplicates  # noqa: E402
from sprayerd.training.dense.samples import PlantInstance, SegmentationSample  # noqa: E402
from sprayerd.training.dense.sampling import SceneSampler  # noqa: E402

IS_WEED = np.array([False, True, True, False])


def build_sample(seed, *labels):
    image = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
    return SegmentationSample(image, [PlantInstance(label, 0, 0, np.ones((4, 4), np.uint8), 16) for label in labels])


@pytest.mark.parametrize(("step_count", "expected_count"), [(1, 0), (3999, 0), (4000, 2), (12000, 6), (10**6, 6)])
def test_teacher_count_scales_with_step_count(step_count, expected_count):
    assert distillation.count_teachers(step_count) == expected_count


def test_near_duplicates_are_counted_and_downweighted():
    samples = [build_sample(0)] * 9 + [build_sample(1)]
    assert count_near_duplicates(samples).tolist() == [9] * 9 + [1]
    rng, sampler = np.random.default_rng(0), SceneSampler(samples, IS_WEED, is_balanced=True)
    assert np.mean([sampler.scenes.sample_item(rng) == 9 for _ in range(2000)]) == pytest.approx(1 / 4, abs=0.03)
    assert not sampler.weeds and not sampler.crops


@pytest.mark.parametrize(("is_balanced", "expected_fraction"), [(False, 0.1), (True, 0.5)])
def test_balanced_policy_samples_weed_classes_equally(is_balanced, expected_fraction):
    rng, sampler = np.random.default_rng(0), SceneSampler([build_sample(0, *[1] * 9, 2, 3)], IS_WEED, is_balanced)
    label_counts = Counter(sampler.weeds.sample_item(rng)[1].label for _ in range(2000))
    assert set(label_counts) == {1, 2}
    assert label_counts[2] / 2000 == pytest.approx(expected_fraction, abs=0.03)


def test_flipped_prediction_is_aligned_with_input():
    images = torch.rand(2, 5, 7, 4)
    for seed in range(12):
        torch.manual_seed(seed)
        assert torch.allclose(
            distillation.predict_with_random_flip(lambda x: x, images), images.permute(0, 3, 1, 2).softmax(1)
        )


def test_distillation_resumes_at_interrupted_teacher_and_converges(tmp_path, monkeypatch):
    thread_count = torch.get_num_threads()
    monkeypatch.setattr(distillation, "BATCH_SIZE", 3)
    monkeypatch.setattr(distillation, "MIN_TEACHER_STEPS", 90)
    policies, run_training_step = [], loop.run_training_step

    def record_and_run_step(network, spec, batch, device):
        policies.append(spec.sample_batch.keywords["policy"])
        if len(policies) == 100:
            signal.raise_signal(signal.SIGINT)
        return run_training_step(network, spec, batch, device)

    monkeypatch.setattr(loop, "run_training_step", record_and_run_step)
    dataset_directory = harness.write_yolo_dataset(tmp_path / "data", ["soy", "weed"], harness.render_crop_and_weed)
    command = ("train", "dense", dataset_directory, "--out", tmp_path / "m[1].onnx", "--steps", 240, "--no-pretrained")
    torch.set_num_threads(1)
    try:
        with pytest.raises(SprayerError, match="stopped after step 10 of 90"):
            run_cli(*command)
        assert run_cli_json(*command)["weeds_hit"] == 1
    finally:
        torch.set_num_threads(thread_count)
    assert (
        policies[:240]
        == [distillation.BALANCED_POLICY] * 90
        + [distillation.UNIFORM_POLICY] * 90
        + [distillation.BALANCED_POLICY] * 60
    )
    assert [path.name for path in tmp_path.glob("m*")] == ["m[1].onnx"]
