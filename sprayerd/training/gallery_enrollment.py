"""Enrollment of a species in a `hash` model's gallery, without training. Importable without torch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from sprayerd.datasets.directory import collect_image_paths
from sprayerd.datasets.images import read_image
from sprayerd.datasets.plant_images import crop_square
from sprayerd.detectors.detector import Image
from sprayerd.detectors.gallery import GALLERY_KEY, Gallery
from sprayerd.detectors.hash import UNKNOWN_LABEL, HashDetector, extract_features
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.roles import infer_roles, prompt_for_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically

VIEWS_PER_IMAGE = 8  # four 90° rotations, each with and without a flip
MAX_ENTRIES = 1_000_000
MAX_LABEL_LENGTH = 80


def enroll_species(
    path: Path, label: str, image_paths: Sequence[Path], role: Role | None, output_path: Path
) -> dict[str, object]:
    model = Model(path)
    if model.info.method != "hash":
        raise SprayerError(f"only a hash model has a gallery, and {path.name} is {model.info.method}; train it again")
    label = next((name for name in model.roles if name.casefold() == label.strip().casefold()), label.strip())
    if not 0 < len(label) <= MAX_LABEL_LENGTH or not label.isprintable() or label.casefold() == UNKNOWN_LABEL:
        raise SprayerError(f"--label takes a name of up to {MAX_LABEL_LENGTH} characters, other than {UNKNOWN_LABEL!r}")
    roles = {**model.roles, label: role or model.roles.get(label) or _choose_role(label, model)}
    detector, files = HashDetector(model), collect_image_paths(image_paths)
    if len(detector.gallery.labels) + VIEWS_PER_IMAGE * len(files) > MAX_ENTRIES:
        raise SprayerError(f"a gallery is limited to {MAX_ENTRIES:,} entries, and each image adds {VIEWS_PER_IMAGE}")

    def generate_views() -> Iterator[Image]:
        for file in files:
            image = crop_square(read_image(file, detector.extras.side_px))
            yield from (
                np.ascontiguousarray(np.rot90(mirrored, rotation_count))
                for mirrored in (image, image[::-1])
                for rotation_count in range(4)
            )

    features, codes = extract_features(model.session, generate_views(), detector.extras.side_px)
    prior_matches = [
        detector.match_feature(*query)
        for query in zip(features[::VIEWS_PER_IMAGE], codes[::VIEWS_PER_IMAGE], strict=True)
    ]
    gallery = detector.gallery + Gallery.from_features(features, codes, [list(roles).index(label)] * len(features))
    info = model.info.model_copy(update={"classes": roles})
    backup_path = _write_backup(path) if output_path.exists() and output_path.samefile(path) else None
    write_model(onnx.load_from_string(path.read_bytes()), info, output_path, {GALLERY_KEY: gallery.to_base64()})
    return {
        "model": str(output_path),
        "backup": backup_path and str(backup_path),
        "label": label,
        "role": roles[label],
        "photographs": len(files),
        "gallery": len(gallery.labels),
        "taken_for": Counter(match.label if detector.is_known(match) else UNKNOWN_LABEL for match in prior_matches),
    }


def _choose_role(label: str, model: Model) -> Role:
    role = infer_roles([label]).get(label)
    # A second crop may be a volunteer in the first.
    if role is None or (role == "protect" and "protect" in model.roles.values()):
        return prompt_for_roles([label], "Give --spray or --protect.")[label]
    return role


def _write_backup(path: Path) -> Path:
    """Copy `path` to the first unused NAME.backup-N.onnx, since gallery entries cannot be removed."""
    candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))
    with write_atomically(backup_path) as temporary_path:
        path.copy(temporary_path)
    return backup_path
