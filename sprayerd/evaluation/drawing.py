"""Visualizations of predictions and mispredictions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from sprayerd.datasets.directory import collect_image_paths
from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.datasets.images import prefetch_items, read_image
from sprayerd.datasets.plant_images import crop_square
from sprayerd.detectors.detector import Detector, Image, View, resize_image
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.model.model_detector import ModelDetector
from sprayerd.detectors.plant_detections import InstanceDetector, PlantDetection, compute_map_shape
from sprayerd.detectors.rows.detector import RowsDetector
from sprayerd.detectors.tiles import TilesDetector
from sprayerd.errors import SprayerError
from sprayerd.evaluation.image_detection import estimate_view
from sprayerd.evaluation.maps import SPARED, SPRAYED, count_class_pixels, predict_class_map
from sprayerd.evaluation.report import FULL_IMAGE_BOX, Misprediction, compute_ratio

Colour = tuple[int, int, int]

# BGR. Warm hues for `spray` classes, cool hues for `protect` classes.
COLOURS: dict[Role, tuple[Colour, ...]] = {
    "spray": ((40, 40, 255), (255, 0, 255), (0, 150, 255), (140, 90, 255), (0, 230, 255), (170, 0, 150)),
    "protect": ((255, 130, 0), (255, 230, 0), (180, 60, 0)),
    "ignore": ((220, 220, 220),),
}
OUTPUT_SUFFIX = ".detected.jpg"  # so that an output never overwrites an input image
TINT_OPACITY = 0.4
COLUMN_COUNT = 6
MAX_THUMBNAIL_COUNT = 24
THUMBNAIL_PX = 224
CONTEXT_FRACTION = 0.06  # of the image size; margin around a misprediction
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_predictions(
    detector: Detector,
    input_paths: Sequence[Path],
    output_directory: Path,
    m_per_px: float | None,
    max_frame_count: int,
) -> Iterator[dict[str, object]]:
    for image, stem, source in prefetch_items(_read_inputs(input_paths, max_frame_count)):
        canvas, prediction = draw_prediction(detector, image, estimate_view(image, detector, m_per_px))
        save_image(canvas, path := output_directory / f"{stem}{OUTPUT_SUFFIX}")
        yield {**source, "picture": str(path), **prediction}


def _read_inputs(input_paths: Sequence[Path], max_frame_count: int) -> Iterator[tuple[Image, str, dict[str, object]]]:
    """Yield each image with a unique output stem, and the JSON fields that identify it."""
    files, stem_counts = collect_image_paths(input_paths), Counter[str]()
    for file in files:
        if file.name.endswith(OUTPUT_SUFFIX) and len(files) > 1:
            continue
        repeat_count = stem_counts[file.stem.casefold()]
        stem_counts[file.stem.casefold()] += 1
        stem = f"{file.stem}.{repeat_count + 1}" if repeat_count else file.stem
        sequence = ImageSequence(file)
        for index, image in sequence.read_images(sequence.sample_indices(max_frame_count)):
            if len(sequence.names) > 1:
                yield image, f"{stem}.frame{index:06}", {"photo": str(file), "frame": index}
            else:
                yield image, stem, {"photo": str(file)}


def draw_prediction(detector: Detector, image: Image, view: View) -> tuple[Image, dict[str, object]]:
    """Return the annotated image and the JSON-serializable prediction."""
    roles = detector.model.roles if isinstance(detector, ModelDetector) else {}
    colours = _assign_colours({**roles, SPRAYED: "spray", SPARED: "protect"})
    if isinstance(detector, InstanceDetector):
        detections = detector.detect_plants(image, view, detector.model.info.threshold)
        canvas = _draw_detections(image, detections, colours, show_captions=not isinstance(detector, TilesDetector))
        return canvas, {"found": [_serialize_detection(detection, roles, image) for detection in detections]}
    class_map, names = predict_class_map(detector, image, view, compute_map_shape(image)[::-1])
    resized_map = cv2.resize(class_map, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    canvas = _apply_tint(image, np.asarray(resized_map, np.uint8), [colours[name] for name in names[1:]])
    counts = count_class_pixels(class_map, len(names))
    cover = {name: compute_ratio(count, class_map.size) for name, count in zip(names[1:], counts[1:], strict=True)}
    # A row's centre line is always protected.
    return canvas, {"cover": cover} | (
        {"rows_found": bool(cover[SPARED])} if isinstance(detector, RowsDetector) else {}
    )


def draw_error_sheet(mispredictions: Sequence[Misprediction]) -> Image:
    """Return a grid of thumbnails by descending severity, captioned with file name, label and prediction."""
    most_severe = sorted(mispredictions, key=lambda misprediction: -misprediction.severity)[:MAX_THUMBNAIL_COUNT]
    sheet = np.zeros(
        (THUMBNAIL_PX * max(1, -(-len(most_severe) // COLUMN_COUNT)), THUMBNAIL_PX * COLUMN_COUNT, 3), np.uint8
    )
    if not most_severe:
        _draw_caption(sheet, "no mistakes", (0, 0), 0.8)
    for index, misprediction in enumerate(most_severe):
        image = read_image(misprediction.path)
        if misprediction.box != FULL_IMAGE_BOX:
            start, end = np.round(np.reshape(misprediction.box, (2, 2)) * image.shape[1::-1]).astype(int).tolist()
            cv2.rectangle(image, start, end, COLOURS["spray"][0], 1 + len(image) // 1000)
        left, top, right, bottom = misprediction.box
        context_crop = crop_square(
            image,
            (left - CONTEXT_FRACTION, top - CONTEXT_FRACTION, right + CONTEXT_FRACTION, bottom + CONTEXT_FRACTION),
        )
        thumbnail = np.array(resize_image(context_crop, THUMBNAIL_PX, THUMBNAIL_PX), np.uint8)
        for y_px, text in (
            (0, misprediction.path.name),
            (186, f"label: {misprediction.true_label}"),
            (205, f"model: {misprediction.predicted_label}"),
        ):
            _draw_caption(thumbnail, text, (0, y_px), 0.45)
        y_px, x_px = (THUMBNAIL_PX * cell_index for cell_index in divmod(index, COLUMN_COUNT))
        sheet[y_px : y_px + THUMBNAIL_PX, x_px : x_px + THUMBNAIL_PX] = thumbnail
    return sheet


def save_image(image: Image, path: Path) -> None:
    if not cv2.haveImageWriter(path.name):
        raise SprayerError(f"unsupported image file name {path.name}; use .jpg or .png")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())


def _assign_colours(roles: Mapping[str, Role]) -> dict[str, Colour]:
    names = {role: [name for name, class_role in roles.items() if class_role == role] for role in COLOURS}
    return {name: COLOURS[role][names[role].index(name) % len(COLOURS[role])] for name, role in roles.items()}


def _apply_tint(image: Image, index_map: Image, colours: Sequence[Colour]) -> Image:
    palette = np.zeros((256, 1, 3), np.uint8)
    palette[1 : 1 + len(colours), 0] = np.reshape(colours, (-1, 3))
    tinted = cv2.addWeighted(image, 1 - TINT_OPACITY, cv2.applyColorMap(index_map, palette), TINT_OPACITY, 0)
    return np.asarray(cv2.copyTo(tinted, index_map, image.copy()), np.uint8)


def _draw_detections(
    image: Image, detections: Sequence[PlantDetection], colours: Mapping[str, Colour], show_captions: bool
) -> Image:
    """Without `show_captions` (for grid cells), tint the boxes by class and add a legend."""
    labels = sorted({detection.plant.label for detection in detections})
    palette = [colours.get(label, COLOURS["ignore"][0]) for label in labels]
    index_map = np.zeros(image.shape[:2], np.uint8)
    for detection in sorted(detections, key=lambda detection: detection.probability):
        if detection.plant.outline or not show_captions:
            detection.plant.draw(index_map, 1 + labels.index(detection.plant.label))
    canvas, size_px, scale = _apply_tint(image, index_map, palette), image.shape[1::-1], max(0.4, len(image) / 1400)
    for detection in detections:
        colour = palette[labels.index(detection.plant.label)]
        start, end = np.round(np.reshape(detection.plant.box, (2, 2)) * size_px).astype(int).tolist()
        cv2.rectangle(canvas, start, end, colour, round(3 * scale))
        if show_captions:
            probability_text = f" {detection.probability:.2f}" if detection.probability < 1 else ""
            _draw_caption(canvas, detection.plant.label + probability_text, (start[0], start[1]), scale, colour)
        if detection.stem:
            base, top = np.round(np.multiply(detection.stem, size_px)).astype(int).tolist()
            cv2.line(canvas, base, top, COLOURS["spray"][0], round(6 * scale))
    for row, (label, colour) in enumerate([] if show_captions else zip(labels, palette, strict=True)):
        _draw_caption(canvas, label, (0, round(row * 42 * scale)), scale, colour)
    return canvas


def _draw_caption(
    canvas: Image, text: str, at_px: tuple[int, int], scale: float, colour: Colour = (255, 255, 255)
) -> None:
    (width, height), baseline_px = cv2.getTextSize(text, FONT, scale, 1)
    left, top = at_px
    cv2.rectangle(canvas, at_px, (left + width + 4, top + height + baseline_px + 2), (0, 0, 0), cv2.FILLED)
    cv2.putText(canvas, text, (left + 2, top + height + 2), FONT, scale, colour, 1, cv2.LINE_AA)


def _serialize_detection(detection: PlantDetection, roles: Mapping[str, Role], image: Image) -> dict[str, object]:
    size_px = image.shape[1::-1]
    return {
        "label": detection.plant.label,
        "role": roles.get(detection.plant.label, "ignore"),
        "probability": round(detection.probability, 4),
        "box_px": np.multiply(detection.plant.box, size_px * 2).round(2).tolist(),
        **({"foot_px": np.multiply(detection.stem.base, size_px).round(2).tolist()} if detection.stem else {}),
    }
