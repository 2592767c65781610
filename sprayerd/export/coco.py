"""Exports a job's frames and the detector's labels as a COCO dataset, to correct and train on."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sprayerd.core.detection_result import THRESHOLD_SCORE, ScoreMap
from sprayerd.core.events import Observation
from sprayerd.errors import SprayerError
from sprayerd.recording.messages import DetectorRecord, WeedCoverRecord
from sprayerd.recording.reader import RecordingReader

# Consecutive frames show the same plants, so the validation split is the end of the job, not a random sample.
VALIDATION_FRACTION = 0.2
MIN_PLANT_AREA_PX = 12
OUTLINE_TOLERANCE_PX = 0.7
DEFAULT_CATEGORY_NAMES = {"spray": "weed", "protect": "crop"}


def write_coco(recordings: Sequence[RecordingReader], directory: Path, max_frames: int) -> tuple[int, int, list[str]]:
    """Return the numbers of frames and labels, and notes on how much of each job the frames cover."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SprayerError(f"{directory} is not an empty directory; labels that you have corrected there would be lost")
    frame_paths: list[Path] = []
    notes: list[str] = []
    for recording in recordings:
        paths, coverage = _list_frames(recording)
        frame_paths += paths
        notes += coverage, *recording.warnings
    if not frame_paths:
        raise SprayerError(
            f"no frames of {recordings[0].path} were kept; they belong in the .frames directory beside it, "
            "from which later jobs delete them to stay within record.frames_gb"
        )
    directory.mkdir(parents=True, exist_ok=True)
    # A failed export leaves the directory empty, and so can be repeated.
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        frame_count, label_count = _write_splits(recordings, frame_paths, max_frames, notes, Path(temporary_directory))
        for split_directory in list(Path(temporary_directory).iterdir()):
            split_directory.rename(directory / split_directory.name)
    return frame_count, label_count, notes


def _list_frames(recording: RecordingReader) -> tuple[list[Path], str]:
    """Return the frames that have an observation to label them, and a description of their coverage."""
    exposures = {(cover.exposure_s, cover.camera_index) for cover in recording.read_messages(WeedCoverRecord)}
    paths_by_time = sorted(
        (observation.exposure_s - recording.run_start.start_s, path)
        for observation in recording.read_messages(Observation)
        if (observation.exposure_s, observation.camera) in exposures
        and (path := recording.get_frame_path(observation.camera, observation.exposure_s))
        and path.stat().st_size
    )
    coverage = f"{recording.path.name} has {len(paths_by_time)} of its {len(exposures)} frames"
    if paths_by_time:
        first_s, last_s = (exposure[0] - recording.run_start.start_s for exposure in (min(exposures), max(exposures)))
        times_s = [time_s for time_s, _ in paths_by_time]
        coverage += (
            f": from {times_s[0]:.1f} s to {times_s[-1]:.1f} s of a job that was observed from {first_s:.1f} s to "
            f"{last_s:.1f} s, at most {np.diff(times_s).max(initial=0):.1f} s apart"
        )
    return [path for _, path in paths_by_time], coverage


def _write_splits(
    recordings: Sequence[RecordingReader],
    frame_paths: Sequence[Path],
    max_frames: int,
    notes: Sequence[str],
    directory: Path,
) -> tuple[int, int]:
    selected_paths = [
        frame_paths[index]
        for index in np.linspace(0, len(frame_paths) - 1, min(max_frames, len(frame_paths))).round().astype(int)
    ]
    train_count = len(selected_paths) - int(VALIDATION_FRACTION * len(selected_paths) + 0.5)
    split_by_path = {path: "train" if index < train_count else "val" for index, path in enumerate(selected_paths)}
    categories: dict[str, int] = {}
    splits: dict[str, dict[str, list[Any]]] = {
        name: {"images": [], "annotations": []} for name in split_by_path.values()
    }
    for name in splits:
        (directory / name).mkdir(parents=True)
    for number, recording in enumerate(recordings, 1):
        target_id, protect_id = (_register_category(recording, role, categories) for role in DEFAULT_CATEGORY_NAMES)
        for observation in recording.read_messages(Observation):
            path = recording.get_frame_path(observation.camera, observation.exposure_s)
            if path is None or path not in split_by_path:
                continue
            split, file_name = splits[split_by_path[path]], f"job{number}-{path.name}"
            shutil.copyfile(path, directory / split_by_path[path] / file_name)
            image_id, (width, height) = len(split["images"]) + 1, observation.size_px
            split["images"].append({"id": image_id, "file_name": file_name, "width": width, "height": height})
            for scores, category_id in (
                (observation.detection.target, target_id),
                (observation.detection.protect, protect_id),
            ):
                for annotation in (
                    _extract_annotations(scores, observation.size_px) if scores is not None and category_id else ()
                ):
                    ids = {"id": len(split["annotations"]) + 1, "image_id": image_id, "category_id": category_id}
                    split["annotations"].append(ids | annotation)
    info = {"description": "Model-labelled by sprayerd: correct these before training on them", "notes": notes}
    category_entries = [{"id": number, "name": name} for name, number in categories.items()]
    for name, split in splits.items():
        (directory / name / "_annotations.coco.json").write_text(
            json.dumps({"info": info, "categories": category_entries, **split})
        )
    frame_count, label_count = (sum(len(split[key]) for split in splits.values()) for key in ("images", "annotations"))
    return frame_count, label_count


def _register_category(recording: RecordingReader, role: str, categories: dict[str, int]) -> int | None:
    """An observation has one score map per role, so the category takes a class name only if the role has one class."""
    classes = next(recording.read_messages(DetectorRecord), DetectorRecord("", {})).classes
    names = [name for name, class_role in classes.items() if class_role == role]
    if not names:
        return None
    name = names[0] if len(names) == 1 and recording.job.model != "green" else DEFAULT_CATEGORY_NAMES[role]
    return categories.setdefault(name, len(categories) + 1)


def _extract_annotations(scores: ScoreMap, size_px: tuple[int, int]) -> Iterator[dict[str, Any]]:
    mask = (cv2.resize(scores, size_px) >= THRESHOLD_SCORE).view(np.uint8)
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        outline, area_px = cv2.approxPolyDP(contour, OUTLINE_TOLERANCE_PX, True), cv2.contourArea(contour)
        if area_px >= MIN_PLANT_AREA_PX and len(outline) >= 3:
            polygon = (outline.ravel() + 0.5).tolist()
            yield {"segmentation": [polygon], "bbox": cv2.boundingRect(contour), "area": area_px, "iscrowd": 0}
