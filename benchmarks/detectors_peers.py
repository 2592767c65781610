"""`soy` and `plants` beside YOLO nano networks, and `green` beside OpenWeedLocator's `exhsv`.

    python -m benchmarks.detectors_peers DATA/val [speed] [plants]

Run it in an environment of its own, as Ultralytics is AGPL:

    pip install '.[train]' ultralytics imutils && pip install --no-deps openweedlocator-tools

Each YOLO is built from its description with random weights, which take as long to run as trained ones.
"""

import contextlib
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from sprayerd.config.detector import DetectorConfig
from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.datasets.images import read_image
from sprayerd.datasets.reader import read_split
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.green import GreenDetector
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.model.quantization import CalibrationReader
from sprayerd.simulation.bench import FrameTimer, load_image_frames
from sprayerd.simulation.field import M_PER_PX

with contextlib.redirect_stdout(sys.stderr):
    from owl.detection.detectors import GreenOnBrown  # type: ignore[import-not-found]

ROUNDS, FRAMES_PER_ROUND = 8, 8
OWL_MIN_AREA_PX = 1  # its default


def export_yolo(name: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        from ultralytics import YOLO  # type: ignore[import-not-found]

        model = YOLO(f"{name}.yaml")
        model.model.pt_path = str(Path(directory) / f"{name}.pt")
        return Path(model.export(format="onnx", imgsz=(480, 640), simplify=False)).read_bytes()


def compare(name: str, ours: FrameTimer, peer: Callable[[Any], object], inputs: Sequence[NDArray[Any]]) -> None:
    """In alternate rounds, so that background load slows both."""
    our_times_s, input_cycle = ours.measure_times_s(), cycle(inputs)
    ours_s: list[float] = []
    peer_s: list[float] = []
    for _ in range(ROUNDS):
        ours_s += map(sum, islice(our_times_s, FRAMES_PER_ROUND))
        for peer_input in map(np.copy, islice(input_cycle, FRAMES_PER_ROUND)):  # OpenWeedLocator draws on its input
            start_s = time.perf_counter()
            peer(peer_input)
            peer_s.append(time.perf_counter() - start_s)
    ours_ms, peer_ms = 1000 * np.median(ours_s), 1000 * np.median(peer_s)
    print(f"| {name} | {ours_ms:.2f} ms | {peer_ms:.1f} ms | {peer_ms / ours_ms:.1f}× |", flush=True)


def quantize_yolo(graph: bytes, tensors: Sequence[NDArray[Any]]) -> bytes:
    """Of three static quantizations that were timed, this one runs fastest."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "yolo.onnx")
        quantization.quant_pre_process(onnx.load_from_string(graph), path, skip_symbolic_shape=True)
        quantization.quantize_static(
            path,
            path,
            CalibrationReader("images", tensors),
            op_types_to_quantize=["Conv", "Mul", "Sigmoid", "Add", "Concat", "Split", "MaxPool", "Resize"],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return path.read_bytes()


def compare_speed(directory: Path) -> None:
    frames = load_image_frames(directory, (640, 480))
    tensors = [cv2.dnn.blobFromImage(frame, 1 / 255, swapRB=True) for frame in frames]
    graphs = {name: export_yolo(name.lower()) for name in ("YOLO11n", "YOLO26n")}
    graphs |= {f"8-bit {name}": quantize_yolo(graph, tensors[:4]) for name, graph in graphs.items()}
    cv2.setNumThreads(1)
    print("| Decoded frame to planned spray | Ours | Peer | Ratio |\n|---|---|---|---|")
    pairs = [("soy", name) for name in graphs]
    pairs += [(model, name) for model in ("plants", "rows") for name in ("YOLO26n", "8-bit YOLO26n")]
    for model, name in pairs:
        network = OnnxSession(graphs[name], name, "cpu", 1)
        compare(
            f"`{model}`, 640×480, against the network of {name}",
            FrameTimer(DetectorConfig(model=model, provider="cpu", threads=1), frames),
            partial(lambda session, tensor: session.run(None, {"images": tensor}), network.inference_session),
            tensors,
        )
    frames = load_image_frames(directory, (1456, 1088))
    exhsv = partial(GreenOnBrown().find, algorithm="exhsv")
    compare("`green`, 1456×1088, against `exhsv`", FrameTimer(DetectorConfig(model="green"), frames), exhsv, frames)


def compute_green_mask(image: Image) -> NDArray[np.uint8]:
    scores = cv2.resize(GreenDetector().detect(image, View(M_PER_PX)).target, image.shape[1::-1])
    return np.asarray(scores >= THRESHOLD_SCORE, np.uint8)


def compute_exhsv_mask(image: Image) -> NDArray[np.uint8]:
    contours = GreenOnBrown().find(image.copy(), algorithm="exhsv")[0]
    mask = np.zeros(image.shape[:2], np.uint8)
    cv2.drawContours(
        mask, [contour for contour in contours if cv2.contourArea(contour) > OWL_MIN_AREA_PX], -1, 1, cv2.FILLED
    )
    return mask


def plants(directory: Path) -> None:
    print("| | Plants touched | Half covered | Pixel recall | Pixel precision | Patches on a plant | Other patches |")
    print("|---|---|---|---|---|---|---|")
    for name, find in {"`green`": compute_green_mask, "`exhsv`": compute_exhsv_mask}.items():
        count: Counter[str] = Counter()
        for annotated_image in read_split(directory).images:
            detected_mask = find(read_image(annotated_image.path))
            truth = np.zeros_like(detected_mask)
            for plant in annotated_image.plants:
                outline = np.zeros_like(detected_mask)
                plant.draw(outline, 1)
                covered_px, area_px = cv2.countNonZero(detected_mask & outline), cv2.countNonZero(outline)
                count.update(plants=1, touched=int(covered_px > 0), covered=int(2 * covered_px >= area_px))
                truth |= outline
            labels, patches = cv2.connectedComponents(detected_mask)
            count.update(patches=labels - 1, true_patches=int(np.count_nonzero(np.unique(patches[truth > 0]))))
            count.update(
                detected=int(detected_mask.sum()), truth=int(truth.sum()), both=int((detected_mask & truth).sum())
            )
        pairs = ("touched", "plants"), ("covered", "plants"), ("both", "truth"), ("both", "detected")
        fractions = " | ".join(f"{count[part] / count[whole]:.1%}" for part, whole in pairs)
        print(f"| {name} | {fractions} | {count['true_patches']} | {count['patches'] - count['true_patches']} |")


if __name__ == "__main__":
    for table in sys.argv[2:] or ("speed", "plants"):
        {"speed": compare_speed, "plants": plants}[table](Path(sys.argv[1]))
        print()
