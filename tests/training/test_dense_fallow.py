import numpy as np
import pytest

from sprayerd.detectors.model.lighting import recolour_scene
from sprayerd.errors import SprayerError
from tests.detectors import harness

torch = pytest.importorskip("torch")

from sprayerd.training.dense.lanes import LaneAreas  # noqa: E402
from sprayerd.training.dense.model_labelling import label_image  # noqa: E402
from sprayerd.training.dense.samples import PlantInstance, SegmentationSample  # noqa: E402
from sprayerd.training.dense.sampling import MODEL_LABELLED_FRACTION, SceneSampler  # noqa: E402
from sprayerd.training.dense.tuning import tune_operating_point  # noqa: E402

IS_WEED = np.array([False, True])


def build_plant(left, top, side_px=16):
    return PlantInstance(1, left, top, np.ones((side_px, side_px), np.uint8), side_px**2)


def predict_green_logits(pixels):
    green = torch.nn.functional.avg_pool2d(pixels[:, 1:2], 4) - 128
    return torch.cat([-green, green], 1) / 128


@pytest.mark.parametrize("shape", [(70, 50), (200, 333)])
def test_model_labels_are_aligned_with_the_image(shape):
    image = np.zeros((*shape, 3), np.uint8)
    image[-30:-10, -40:-10, 1] = 255
    sample = label_image([predict_green_logits], image)
    (plant,) = sample.plants
    assert sample.is_model_labelled
    assert (plant.top, plant.left, *plant.mask.shape) == pytest.approx((shape[0] - 30, shape[1] - 40, 20, 30), abs=2)


def test_model_labelled_fraction_is_independent_of_their_count():
    rng = np.random.default_rng(0)
    samples = [
        SegmentationSample(harness.render_soil(rng), [build_plant(0, 0)], is_model_labelled=index > 0)
        for index in range(20)
    ]
    sampler = SceneSampler(samples, IS_WEED, is_balanced=True)
    draws = [(sampler.scenes.sample_item(rng), sampler.weeds.sample_item(rng)[0]) for _ in range(2000)]
    assert np.mean(np.array(draws) > 0, 0) == pytest.approx([MODEL_LABELLED_FRACTION] * 2, abs=0.04)


def test_recolouring_makes_some_leaves_red_and_keeps_grey_soil_grey():
    image, rng = np.full((32, 32, 3), 120, np.uint8), np.random.default_rng(0)
    image[8:20, 8:20] = (60, 150, 70)
    recoloured = np.array([recolour_scene(image, rng) for _ in range(100)])
    assert 0.03 < np.mean(recoloured[:, 14, 14].argmax(1) == 2) < 0.3
    assert np.ptp(recoloured[:, 0, 0], axis=1).max() <= 1


def test_fallow_threshold_hits_the_plant_and_ignores_weaker_responses():
    sample = SegmentationSample(np.zeros((128, 128, 3), np.uint8), [build_plant(32, 32)])
    plant = np.zeros((32, 32), np.float32)
    plant[8:12, 8:12], plant[20:24, 20:24] = 0.4, 0.3
    point = tune_operating_point([LaneAreas(sample, IS_WEED)], [np.stack([1 - plant, plant])], IS_WEED, is_fallow=True)
    assert point.metrics.weeds_hit == 1 and point.metrics.bare_wetted < 0.01


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["dense", "--fallow", "--protect", "soy"], "--fallow sprays every plant"),
        (["dense", "--steps", 10, "--unlabelled", "data"], "--unlabelled needs teachers"),
        (["dense", "--unlabelled", "empty"], "contains no images"),
        (["tiles", "--unlabelled", "data"], "--unlabelled is for dense, not tiles"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, monkeypatch, options, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    harness.write_yolo_dataset(tmp_path / "data", ["soy", "weed"], harness.render_crop_and_weed)
    with pytest.raises(SprayerError, match=expected_message):
        harness.run_cli("train", options[0], "data", "--out", "m.onnx", "--no-pretrained", *options[1:])
