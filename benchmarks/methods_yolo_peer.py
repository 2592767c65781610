"""The peer's half of methods_yolo.py. It runs in Ultralytics' own environment, and imports nothing from sprayerd.

    PEER_PYTHON methods_yolo_peer.py OUT PHOTO...

Builds each network from its description, exports it, and writes what Ultralytics finds in each photograph.
"""

import importlib.util
import json
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from ultralytics import YOLO  # type: ignore[import-not-found]

SIZE = 320
NAMES = {0: "soy", 1: "weed", 2: "grassy weed"}
EXPORTS = {
    "v5u": ("yolov5n.yaml", {}),
    "v8": ("yolov8n.yaml", {}),
    "v8-seg": ("yolov8n-seg.yaml", {}),
    "11": ("yolo11n.yaml", {}),
    "11-seg": ("yolo11n-seg.yaml", {}),
    "11-any-size": ("yolo11n.yaml", {"dynamic": True}),
    "11-oblong": ("yolo11n.yaml", {"imgsz": (256, 416)}),
    "11-with-nms": ("yolo11n.yaml", {"nms": True}),
}


def fit_batch_norms(network: torch.nn.Module, images: list[str]) -> None:
    """Untrained, a network finds nothing. With batch norms fitted to the photographs, it responds to them."""
    frames = np.stack([cv2.resize(cv2.imdecode(np.fromfile(path, np.uint8), 1), (SIZE, SIZE)) for path in images])  # type: ignore[arg-type]
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.fill_(0.5)  # at 1, so deep a network is chaotic and magnifies rounding
    with torch.no_grad():
        network.train()(torch.from_numpy(frames).permute(0, 3, 1, 2).flip(1) / 255)
    network.eval()


def main(output_directory: Path, images: list[str]) -> None:
    for name, (description, options) in EXPORTS.items():
        torch.manual_seed(0)
        model = YOLO(description)
        model.model = type(model.model)(description, nc=len(NAMES), verbose=False)
        model.model.names, model.model.args, model.model.task = NAMES, {"imgsz": SIZE, "data": ""}, model.task
        head = model.model.model[-1]
        for boxes, classes in zip(head.cv2, head.cv3, strict=True):
            boxes[-1].bias.data = -0.5 * torch.arange(16.0).repeat(4)
            boxes[-1].weight.data *= 6
            classes[-1].bias.data.fill_(-4)
            classes[-1].weight.data *= 8
        fit_batch_norms(model.model, images)
        model.model.pt_path = str(output_directory / f"{name}.pt")
        exported = YOLO(model.export(format="onnx", simplify=False, **{"imgsz": SIZE, **options}), task=model.task)
        detections = {}
        for path in images:
            result = exported.predict(path, device="cpu", verbose=False, imgsz=options.get("imgsz", SIZE))[0]
            detections[path] = result.boxes.data.tolist()
            if result.masks is not None:
                np.save(output_directory / f"{name}-{Path(path).stem}.npy", result.masks.data.numpy() > 0)
        (output_directory / f"{name}.json").write_text(json.dumps(detections))


def export_original_v5(output_directory: Path, images: list[str]) -> None:
    """The YOLOv5 with anchors and objectness, which only the `yolov5` package has. Its masks are not compared."""
    import onnx
    import onnxruntime
    from yolov5.models import yolo  # type: ignore[import-not-found]
    from yolov5.utils import augmentations, general  # type: ignore[import-not-found]

    for name, description in {"v5": "yolov5n.yaml", "v5-seg": "segment/yolov5n-seg.yaml"}.items():
        torch.manual_seed(0)
        network = yolo.DetectionModel(str(Path(yolo.__file__).parent / description), nc=len(NAMES))
        for layer in network.model[-1].m:
            layer.weight.data.view(3, layer.out_channels // 3, -1)[:, 4:] *= 3
            layer.bias.data.view(3, -1)[:, 4] = -2
        fit_batch_norms(network, images)
        network.model[-1].export, network.model[-1].inplace = True, False
        file = output_directory / f"{name}.onnx"
        torch.onnx.export(network, (torch.zeros(1, 3, SIZE, SIZE),), file, input_names=["images"], dynamo=False)
        graph = onnx.load(file)
        onnx.helper.set_model_props(graph, {"stride": "32", "names": str(NAMES)})
        onnx.save(graph, file)
        session, detections = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), {}
        for path in images:
            image = general.cv2.imread(path)
            padded = augmentations.letterbox(image, SIZE, auto=False)[0]
            table = session.run(None, {"images": padded.transpose(2, 0, 1)[None, ::-1] / np.float32(255)})[0]
            rows = general.non_max_suppression(torch.from_numpy(table), nm=table.shape[2] - 5 - len(NAMES))[0]
            general.scale_boxes((SIZE, SIZE), rows[:, :4], image.shape)
            detections[path] = rows[:, :6].tolist()
        (output_directory / f"{name}.json").write_text(json.dumps(detections))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
    if importlib.util.find_spec("yolov5"):
        export_original_v5(Path(sys.argv[1]), sys.argv[2:])
