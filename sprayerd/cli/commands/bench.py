"""`sprayerd bench`."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import AsJson
from sprayerd.errors import SprayerError

app = typer.Typer()


@app.command("bench", rich_help_panel="Models")
def benchmark_model(
    model: Annotated[str, typer.Option(help="green, a shipped model's name, or a path.")] = "soy",
    size: Annotated[str, typer.Option(metavar="WIDTHxHEIGHT", help="Of a frame, in pixels.")] = "640x480",
    frames: Annotated[int, typer.Option(min=1, max=100000, help="How many to time.")] = 200,
    images: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Time these images, not synthetic frames.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=64, help="For ONNX Runtime.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time a model on this computer, from a decoded frame to planned spray."""
    import cv2
    import numpy as np

    from sprayerd.config.camera import MAX_SIDE_PX
    from sprayerd.config.detector import DetectorConfig
    from sprayerd.simulation.bench import FrameTimer, generate_synthetic_frames, load_image_frames

    size_match = re.fullmatch(r"(\d{2,4})[x×](\d{2,4})", size.strip().lower())
    size_px = (int(size_match[1]), int(size_match[2])) if size_match else (0, 0)
    if not 16 <= min(size_px) <= max(size_px) <= min(MAX_SIDE_PX, 4 * min(size_px)):
        raise SprayerError(
            f"--size is like 640x480: 16 to {MAX_SIDE_PX} pixels a side, and no narrower than 1:4; got {size!r}"
        )
    cv2.setNumThreads(1)  # as in the daemon
    input_frames = load_image_frames(images, size_px) if images else generate_synthetic_frames(size_px)
    timer = FrameTimer(DetectorConfig(model=model, threads=threads), input_frames)
    detect_ms, plan_ms = 1000 * np.array(list(islice(timer.measure_times_s(), frames))).T
    metrics = {
        "frame_ms_p50": float(np.median(detect_ms + plan_ms)),
        "frame_ms_p99": float(np.percentile(detect_ms + plan_ms, 99)),
        "detect_ms_p50": float(np.median(detect_ms)),
        "plan_ms_p50": float(np.median(plan_ms)),
    }
    provider = timer.frame_processor.detector.provider
    if as_json:
        print(json.dumps({"model": model, "size_px": size_px, "frames": frames, "provider": provider} | metrics))
        return
    print(f"{model} at {size_px[0]}×{size_px[1]} on the {provider.upper()}, over {frames} frames")
    print(
        "{frame_ms_p50:.2f} ms a frame (detector {detect_ms_p50:.2f}, planner {plan_ms_p50:.2f}); "
        "{frame_ms_p99:.2f} ms at the 99th percentile".format_map(metrics)
    )
