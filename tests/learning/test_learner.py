import numpy as np
import pytest

from sprayerd.api.detection import load_detector
from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.errors import SprayerError
from sprayerd.learning.field_images import ImageScale
from sprayerd.learning.learner import Learner, LearningOptions
from sprayerd.learning.suggestions import derive_row_taps, find_uncertain_segment
from sprayerd.learning.taps import CLASSES, CROP, GROUND, WEED, Tap
from tests.learning.scenes import FieldVideo, write_weights

BARE_TAP = Tap(0, 150, 2, WEED)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return FieldVideo(tmp_path_factory.mktemp("video") / "walk.mp4", 6, (640, 384))


@pytest.fixture(scope="module")
def learner(video):
    write_weights(video.path.parent.joinpath)
    options = LearningOptions(video.path, video.path.with_name("model.onnx"), ImageScale(0.002), video.path.parent)
    return Learner(options, ImageSequence(video.path), [], lambda text: None)


def build_taps(rows):
    return [Tap(frame, x, y, CLASSES.index(name)) for frame, x, y, name in rows]


def test_taps_that_contradict_each_other_give_an_unfit_model(learner, video, caplog):
    crop_points = video.points["crop"][::3]
    result = learner.learn_model([Tap(*point, (CROP, WEED)[index % 2]) for index, point in enumerate(crop_points)])
    assert result.verdict == "unfit"
    load_detector(result.model)
    assert "Unfit" in caplog.text


def test_few_taps_give_no_estimate_and_undetected_taps_are_counted(learner, video):
    result = learner.learn_model([*build_taps(video.select_taps(3)), BARE_TAP])
    assert (result.verdict, result.hit_pct, result.undetected_taps) == ("too_few_taps", None, 1)
    assert "do not spray" in result.text


def test_a_class_with_no_detected_plant_is_an_error(learner, video):
    with pytest.raises(SprayerError, match="no weed tap is on a detected plant"):
        learner.learn_model([Tap(*video.points["crop"][0], CROP), BARE_TAP])


def test_ground_taps_remove_only_what_resembles_them(learner, video):
    classifier = learner.classifier
    taps = [Tap(*point, CROP) for point in video.points["crop"][:6]]
    taps += [Tap(*point, GROUND) for point in video.points["weed"][:6]]
    class_indices = classifier.predict_probabilities(taps).argmax(1)
    for name, expected_index in (("crop", CROP), ("weed", GROUND)):
        segments = [classifier.find_segment(Tap(*point, CROP)) for point in video.points[name][6:]]
        assert np.mean(class_indices[segments] == expected_index) > 0.7


def test_the_suggestion_is_unlike_the_tapped_plants_and_can_be_skipped(learner, video):
    classifier = learner.classifier
    taps = [Tap(*point, CROP) for point in video.points["crop"]]
    probabilities = classifier.predict_probabilities(taps, has_crop_prior=False)
    segment = find_uncertain_segment(classifier, probabilities, [])
    assert classifier.find_segment(classifier.locate_segment(segment, WEED)) == segment
    assert classifier.predict_probabilities(build_taps(video.select_taps(8)))[segment].argmax() == WEED
    assert find_uncertain_segment(classifier, probabilities, [segment]) not in (segment, None)


def test_row_taps_agree_with_the_true_classes(learner, video):
    classifier = learner.classifier
    class_indices = classifier.predict_probabilities(build_taps(video.select_taps(10))).argmax(1)
    taps = derive_row_taps(classifier)
    for class_index in (CROP, WEED):
        segments = [classifier.find_segment(tap) for tap in taps if tap.class_index == class_index]
        assert np.mean(class_indices[segments] == class_index) > 0.8
