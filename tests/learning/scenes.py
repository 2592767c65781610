"""Miniature pretrained networks, and a video of a field whose crop and weeds are known."""

from itertools import product

import cv2
import numpy as np
from safetensors.numpy import save_file

from sprayerd.learning.pretrained_weights import BACKBONE_REPOSITORY, TEACHER_REPOSITORY
from sprayerd.simulation.synthetic_field import generate_synthetic_field

TEACHER_CHANNELS, BACKBONE_CHANNELS = 128, 24


def generate_teacher_weights():
    """Return one DINOv2 layer whose embedding is mostly a random projection of a patch's mean colour."""
    rng, width = np.random.default_rng(0), TEACHER_CHANNELS
    shapes = {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width), "attention.output.dense": (width, width)}
    shapes |= {f"attention.attention.{name}": (width, width) for name in ("query", "key", "value")}
    weights = {
        "embeddings.cls_token": rng.normal(0, 1, (1, 1, width)),
        "embeddings.position_embeddings": rng.normal(0, 0.02, (1, 1 + 4 * 4, width)),
        "embeddings.patch_embeddings.projection.weight": rng.normal(0, 1, (width, 3, 1, 1)) / 14**2
        + rng.normal(0, 1e-3, (width, 3, 14, 14)),
        "embeddings.patch_embeddings.projection.bias": rng.normal(0, 1, width),
    }
    for name, shape in shapes.items():
        weights[f"encoder.layer.0.{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
        weights[f"encoder.layer.0.{name}.bias"] = rng.normal(0, 0.1, shape[0])
    for name in ("encoder.layer.0.norm1", "encoder.layer.0.norm2", "layernorm"):
        weights |= {f"{name}.weight": rng.uniform(0.8, 1.2, width), f"{name}.bias": rng.normal(0, 0.1, width)}
    weights |= {f"encoder.layer.0.layer_scale{number}.lambda1": rng.uniform(0.2, 0.6, width) for number in (1, 2)}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def generate_backbone_weights():
    """Return a narrow MobileNetV4 whose features are blurred random projections of the colour."""
    rng, width, weights = np.random.default_rng(0), BACKBONE_CHANNELS, {}
    layers = {("conv_stem", "bn1"): (width, 3, 3, 3)}
    for block, side in (("0.0", 3), ("0.1", 1), ("1.0", 3), ("1.1", 1)):
        layers[f"blocks.{block}.conv", f"blocks.{block}.bn1"] = width, width, side, side
    for stage, index, part in product((2, 3), range(4), ("pw_exp", "dw_mid", "pw_proj")):
        name = f"blocks.{stage}.{index}.{part}"
        layers[f"{name}.conv", f"{name}.bn"] = (width, 1, 3, 3) if part == "dw_mid" else (width, width, 1, 1)
    for (convolution, norm), shape in layers.items():
        mixing = np.eye(width) if shape[1] == width else rng.normal(0, 1, shape[:2])
        weights[f"{convolution}.weight"] = (mixing[..., None, None] + rng.normal(0, 0.02, shape)) / shape[2] ** 2
        weights |= {f"{norm}.{name}": rng.uniform(0.8, 1.2, width) for name in ("weight", "running_var")}
        weights |= {f"{norm}.bias": rng.uniform(0, 1, width), f"{norm}.running_mean": rng.normal(0, 0.1, width)}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_weights(get_directory):
    for repository, weights in (
        (TEACHER_REPOSITORY, generate_teacher_weights()),
        (BACKBONE_REPOSITORY, generate_backbone_weights()),
    ):
        get_directory(repository).mkdir(parents=True)
        save_file(weights, get_directory(repository) / "model.safetensors")


def write_hub_cache(directory):
    """Return the environment in which the hub client finds the miniature networks in its cache."""
    write_weights(lambda repository: directory / f"models--{repository.replace('/', '--')}/snapshots/0")
    for repository_directory in directory.iterdir():
        (repository_directory / "refs").mkdir()
        (repository_directory / "refs/main").write_text("0")
    return {"HF_HUB_CACHE": str(directory)}


def generate_field(length_m, seed):
    """The weeds are yellow-green discs, since the miniature networks see only blurred colour."""
    field = generate_synthetic_field(length_m, seed)
    disc = np.argwhere(np.hypot(*np.mgrid[-9:10, -9:10]) <= 9) - 9
    field.weeds[:] = [tuple((disc + np.mean(pixels, 1).astype(int)).T) for pixels in field.weeds]
    for pixels in field.weeds:
        field.image[pixels], field.crop[pixels] = (30, 190, 130), False
    return field


class FieldVideo:
    """Non-overlapping frames at 2 mm a pixel, and the centre of each plant that they show."""

    def __init__(self, path, frame_count, size_px=(320, 256)):
        self.size_px = size_px
        (width_px, height_px), field = self.size_px, generate_field(frame_count * self.size_px[1] * 0.002, seed=1)
        weed_mask = np.zeros_like(field.crop)
        for pixels in field.weeds:
            weed_mask[pixels] = True
        self.path, self.points = path, {"crop": [], "weed": []}
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 2, self.size_px)
        for index in range(frame_count):
            top = len(field.image) - (frame_count - index) * height_px
            window = np.s_[top : top + height_px, (640 - width_px) // 5 : (640 - width_px) // 5 + width_px]
            writer.write(np.ascontiguousarray(field.image[window]))
            for name, mask in (("crop", field.crop), ("weed", weed_mask)):
                _, _, statistics, centres = cv2.connectedComponentsWithStats(mask[window].astype(np.uint8))
                is_whole = (statistics[1:, cv2.CC_STAT_AREA] > 100) & (
                    abs(centres[1:] / self.size_px - 0.5) < 0.45
                ).all(1)
                self.points[name] += [(index, round(x), round(y)) for x, y in centres[1:][is_whole]]
        writer.release()

    def select_taps(self, count):
        """Return `count` (frame, x, y, class) rows for each class, spread over the video."""
        return sorted(
            (*points[index * len(points) // count], name)
            for name, points in self.points.items()
            for index in range(count)
        )
