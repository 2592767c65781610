"""The state behind the tap page. Its methods may be called from any thread, and every change is saved at once."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.errors import SprayerError
from sprayerd.learning.field_images import FieldImage
from sprayerd.learning.learner import Learner, LearningOptions
from sprayerd.learning.suggestions import derive_row_taps, find_uncertain_segment
from sprayerd.learning.taps import CLASSES, CROP, GROUND, MAX_TAP_COUNT, WEED, Tap, read_taps, write_taps
from sprayerd.learning.verdict import LearningResult

REPLACEMENT_RADIUS_FRACTION = 0.015  # of an image's long side; a new tap replaces an older one within this


class TapSession:
    def __init__(self, options: LearningOptions, on_result: Callable[[LearningResult], None]) -> None:
        self.taps_path = get_taps_path(options)
        self._options, self._on_result, self._lock = options, on_result, threading.RLock()
        self._sequence = ImageSequence(options.photos_path)
        self._taps = read_taps(self.taps_path, self._sequence) if self.taps_path.exists() else []
        self._history: list[list[Tap]] = []
        self._skipped_segments: set[int] = set()
        self._learner: Learner | None = None
        self._progress, self._error, self._revision = "Starting", "", 0
        self._result: LearningResult | None = None

    def analyse_images(self) -> None:
        """Blocks for up to a minute. Raises SprayerError, which the state also reports."""
        try:
            learner = Learner(self._options, self._sequence, self._taps, self._set_progress)
        except SprayerError as error:
            self._error, self._progress = str(error), ""
            raise
        with self._lock:
            self._learner, self._progress = learner, ""
            self._update_predictions()

    def get_state(self) -> dict[str, Any]:
        """Images are identified by position, and points are fractions of an image's width and height."""
        with self._lock:
            state = {"progress": self._progress, "error": self._error, "revision": self._revision}
            if self._learner is None:
                return state
            return state | {
                "images": [self._sequence.names[image.index] for image in self._learner.classifier.images],
                "taps": self._tap_views,
                "can_undo": bool(self._history),
                "suggestion": self._suggestion_view,
                "result": self._result and asdict(self._result) | {"text": self._result.text},
            }

    def get_image(self, position: int) -> FieldImage:
        images = self._get_learner().classifier.images
        if not 0 <= position < len(images):
            raise ValueError(f"image must be 0 to {len(images) - 1}, got {position}")
        return images[position]

    def get_label_map(self, position: int) -> NDArray[np.float32]:
        """Return rows × columns × CLASSES, which is 0 where there is no plant."""
        with self._lock:
            self.get_image(position)
            return self._get_learner().classifier.to_map(position, self._probabilities)

    def add_tap(self, position: int, x_fraction: float, y_fraction: float, class_index: int | None) -> None:
        """Replace the taps near the point. If `class_index` is None, only remove them."""
        image = self.get_image(position)
        x_px, y_px = np.multiply((x_fraction, y_fraction), image.source_size_px).round().tolist()
        radius_px = REPLACEMENT_RADIUS_FRACTION * max(image.source_size_px)
        with self._lock:
            taps = [
                tap
                for tap in self._taps
                if tap.image_index != image.index or np.hypot(tap.x_px - x_px, tap.y_px - y_px) > radius_px
            ]
            self._replace_taps(taps if class_index is None else [*taps, Tap(image.index, x_px, y_px, class_index)])

    def add_row_taps(self) -> None:
        learner = self._get_learner()
        row_taps = derive_row_taps(learner.classifier)
        with self._lock:
            tapped_segments = set(map(learner.classifier.find_segment, self._taps))
            new_taps = [tap for tap in row_taps if learner.classifier.find_segment(tap) not in tapped_segments]
            self._replace_taps([*self._taps, *new_taps])

    def undo_change(self) -> None:
        with self._lock:
            if self._history:
                self._store_taps(self._history[-1])
                self._history.pop()

    def skip_suggestion(self) -> None:
        with self._lock:
            self._get_learner()
            if self._suggested_segment is not None:
                self._skipped_segments.add(self._suggested_segment)
                self._update_predictions()

    def start_training(self) -> None:
        with self._lock:
            learner = self._get_idle_learner()
            self._progress, self._error, self._result = "Starting", "", None
            threading.Thread(target=self._train_model, args=(learner, self._taps), daemon=True).start()

    def _train_model(self, learner: Learner, taps: Sequence[Tap]) -> None:
        try:
            self._result = learner.learn_model(taps)
            self._on_result(self._result)
        except (SprayerError, OSError) as error:
            self._error = str(error)
        finally:
            self._progress = ""

    def _set_progress(self, text: str) -> None:
        self._progress = text

    def _get_learner(self) -> Learner:
        if self._learner is None:
            raise SprayerError(self._error or "the images are still being analysed")
        return self._learner

    def _get_idle_learner(self) -> Learner:
        learner = self._get_learner()
        if self._progress:
            raise SprayerError("wait until the model is saved")
        return learner

    def _replace_taps(self, taps: list[Tap]) -> None:
        if len(taps) > MAX_TAP_COUNT:
            raise SprayerError(f"there can be at most {MAX_TAP_COUNT} taps")
        previous_taps = self._taps
        self._store_taps(taps)
        self._history.append(previous_taps)

    def _store_taps(self, taps: list[Tap]) -> None:
        self._get_idle_learner()
        write_taps(self.taps_path, taps, self._sequence)
        self._taps, self._result, self._error = taps, None, ""
        self._update_predictions()

    def _update_predictions(self) -> None:
        classifier = self._get_learner().classifier
        has_both_classes = {CROP, WEED} <= {tap.class_index for tap in self._taps}
        self._probabilities = classifier.predict_probabilities(self._taps, has_crop_prior=has_both_classes)
        unbiased_probabilities = classifier.predict_probabilities(self._taps, has_crop_prior=False)
        tapped_segments = {segment for segment in map(classifier.find_segment, self._taps) if segment is not None}
        segment = find_uncertain_segment(classifier, unbiased_probabilities, self._skipped_segments | tapped_segments)
        self._suggested_segment = segment
        self._suggestion_view = (
            None if segment is None else self._describe_tap(classifier.locate_segment(segment, GROUND))
        )
        self._tap_views = [self._describe_tap(tap) | {"class": CLASSES[tap.class_index]} for tap in self._taps]
        self._revision += 1

    def _describe_tap(self, tap: Tap) -> dict[str, Any]:
        classifier = self._get_learner().classifier
        position = classifier.positions_by_index[tap.image_index]
        width_px, height_px = classifier.images[position].source_size_px
        is_detected = classifier.find_segment(tap) is not None
        return {"image": position, "x": tap.x_px / width_px, "y": tap.y_px / height_px, "is_detected": is_detected}


def get_taps_path(options: LearningOptions) -> Path:
    """Named after the images, so that one video's taps are never applied to another."""
    return options.output_path.with_name(f"{options.photos_path.resolve().name}.taps.csv")
