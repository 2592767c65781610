"""Synthetic fields, and simulated passes over them with `sprayerd replay`."""

import csv
import json

import cv2
import numpy as np
from typer.testing import CliRunner

from sprayerd.cli.main import app

SOIL, WEED, CROP = (70, 90, 120), (30, 200, 140), (90, 130, 20)
FPS, SPEED_MPS, AHEAD_M = 10, 1.0, 0.8
SIDE_PX, M_PER_PX = 128, 0.005  # from 0.32 m, with a 90° lens
RADIUS_M = 0.06
ROW_M, SIDE_HEIGHT_M, SIDE_PITCH_DEG, SIDE_FOCAL_PX = 0.4, 0.25, 72, 128


def run_cli(*arguments):
    """Run the CLI and return its standard output. A SprayerError propagates."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments))


def render_soil(rng, width_px=SIDE_PX):
    return (SOIL + rng.normal(0, 5, (SIDE_PX, width_px, 1))).astype(np.uint8)


def render_top_view(plants, rng):
    """Plants are (colour, x, y, radius) in pixels."""
    image = render_soil(rng)
    for colour, x, y, radius_px in plants:
        cv2.circle(image, (round(x), round(y)), round(radius_px), colour, cv2.FILLED)
    return image


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)


def write_yolo_dataset(root, class_names, render_sample):
    """`render_sample(rng)` returns an image and its (class, left, top, right, bottom) boxes in pixels."""
    rng = np.random.default_rng(0)
    for split, image_count in (("train", 24), ("val", 8)):
        for index in range(image_count):
            image, boxes = render_sample(rng)
            save_image(root / split / f"{index}.png", image)
            rows = [(label, np.reshape(box, (2, 2)) / image.shape[1::-1]) for label, *box in boxes]
            lines = [" ".join(map(str, [label, *box.mean(0), *np.ptp(box, axis=0)])) for label, box in rows]
            (root / split / f"{index}.txt").write_text("\n".join(lines))
    (root / "classes.txt").write_text("\n".join(class_names))
    return root


def render_crop_and_weed(rng):
    xs = rng.permutation([rng.uniform(14, 48), rng.uniform(80, 114)])
    plants = [
        (colour, x, rng.uniform(14, 114), rng.uniform(10, 14)) for colour, x in zip((CROP, WEED), xs, strict=True)
    ]
    return render_top_view(plants, rng), [
        (label, x - r, y - r, x + r, y + r) for label, (_, x, y, r) in enumerate(plants)
    ]


def render_top_frames(plants, duration_s=2.2):
    """Plants are (colour, metres ahead of the nozzles at the start, metres right)."""
    rng = np.random.default_rng(1)
    for frame_index in range(round(duration_s * FPS)):
        lens_m = AHEAD_M + SPEED_MPS * frame_index / FPS
        offsets_px = [
            (colour, right_m / M_PER_PX, (lens_m - ahead_m) / M_PER_PX) for colour, ahead_m, right_m in plants
        ]
        yield render_top_view(
            [(colour, SIDE_PX / 2 + x, SIDE_PX / 2 + y, RADIUS_M / M_PER_PX) for colour, x, y in offsets_px], rng
        )


def render_side_view(stems_ahead_m, rng, pitch_deg=SIDE_PITCH_DEG):
    """Render a right-facing camera's view of seedlings that are `stems_ahead_m` ahead of the lens."""
    image, boxes, pitch = render_soil(rng, 192), [], np.radians(pitch_deg)

    def project_point(ahead_m, up_m):
        down_m = SIDE_HEIGHT_M - up_m
        depth_m = ROW_M * np.sin(pitch) + down_m * np.cos(pitch)
        below_m = down_m * np.sin(pitch) - ROW_M * np.cos(pitch)
        return 96 - SIDE_FOCAL_PX * ahead_m / depth_m, 64 + SIDE_FOCAL_PX * below_m / depth_m

    for ahead_m in stems_ahead_m:
        strokes = [((0, 0), (0, 0.2)), ((0, 0.1), (-0.07, 0.17)), ((0, 0.15), (0.06, 0.25))]
        lines = np.array([[project_point(ahead_m + offset_m, up_m) for offset_m, up_m in stroke] for stroke in strokes])
        cv2.polylines(image, np.round(lines * 16).astype(np.int32), False, WEED, 3, cv2.LINE_AA, 4)
        box = np.array([*lines.min((0, 1)) - 2, *lines.max((0, 1)) + 2]).clip(0, (192, 128) * 2)
        boxes += [(0, *box)] if 0 < lines[0, 0, 0] < 192 else []
    return image, boxes


def replay_sprayed_spans(
    directory, frames, detector_toml, camera_toml="height_m = 0.32\nhfov_deg = 90", nozzles_m=(-0.24, 0.0, 0.24)
):
    """Replay `frames` and return each pulse as (nozzle, start_m, end_m) on the ground."""
    video = None
    for frame in frames:
        video = video or cv2.VideoWriter(
            str(directory / "pass.avi"), cv2.VideoWriter.fourcc(*"FFV1"), FPS, frame.shape[1::-1]
        )
        video.write(frame)
    video.release()
    (directory / "speed.csv").write_text(f"time_s,speed_mps\n0,{SPEED_MPS}\n9,{SPEED_MPS}\n")
    (directory / "rig.toml").write_text(
        f'[[camera]]\nsource = "pass.avi"\nahead_m = {AHEAD_M}\nevery_nth_frame = 1\n{camera_toml}\n'
        f"[nozzles]\nright_m = {list(nozzles_m)}\nwidth_m = 0.2\nopen_ms = 10\nclose_ms = 10\nflight_ms = 30\n"
        f'[speed]\nsource = "log"\npath = "speed.csv"\n[detector]\n{detector_toml}\n'
    )
    run_cli("replay", directory / "rig.toml", "--pulses", directory / "pulses.csv")
    with (directory / "pulses.csv").open() as file:
        rows = list(csv.DictReader(file))
    return sorted(
        (int(row["nozzle"]), *(SPEED_MPS * (float(row[key]) + 0.04) for key in ("on_s", "off_s"))) for row in rows
    )
