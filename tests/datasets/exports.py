"""One labelled image, written as each labelling tool exports it."""

import json

import cv2
import numpy as np
from PIL import Image

WIDTH_PX, HEIGHT_PX = 80, 40
BOXES = {"soy": (8, 4, 24, 20), "weed": (40, 20, 72, 36)}
NORMALIZED_BOXES = {"soy": (0.1, 0.1, 0.3, 0.5), "weed": (0.5, 0.5, 0.9, 0.9)}
YOLO_BOXES = "0 0.2 0.3 0.2 0.4\n1 0.7 0.7 0.4 0.4\n"
YOLO_POLYGONS = "0 .1 .1 .3 .1 .3 .5 .1 .5\n1 .5 .5 .9 .5 .9 .9 .5 .9\n"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)


def write_image(path, seed=None):
    rng = np.random.default_rng(list(path.name.encode()) if seed is None else seed)
    image = cv2.resize(rng.integers(0, 256, (10, 20, 3), np.uint8), (WIDTH_PX, HEIGHT_PX))
    write_file(path, cv2.imencode(path.suffix.lower(), image)[1].tobytes())


def build_class_map():
    values = np.zeros((HEIGHT_PX, WIDTH_PX), np.uint8)
    for value, (left, top, right, bottom) in enumerate(BOXES.values(), 1):
        values[top:bottom, left:right] = value
    return values


def write_mask(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def build_coco(file_name, shape="box"):
    annotations = []
    for category, (left, top, right, bottom) in enumerate(BOXES.values(), 1):
        column_major = np.r_[0, (build_class_map() == category).T.ravel(), 2]
        run_lengths = np.diff(np.r_[0, np.flatnonzero(np.diff(column_major))]).tolist()
        segmentation = {
            "box": [],
            "polygon": [[left, top, right, top, right, bottom, left, bottom]],
            "runs": {"size": [HEIGHT_PX, WIDTH_PX], "counts": run_lengths},
        }[shape]
        bbox = [left, top, right - left, bottom - top] if shape == "box" else []
        annotations.append({"image_id": 7, "category_id": category, "bbox": bbox, "segmentation": segmentation})
    categories = [{"id": index, "name": name} for index, name in enumerate(["my-project", *BOXES])]
    images = [{"id": 7, "file_name": file_name, "width": WIDTH_PX, "height": HEIGHT_PX}]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def build_voc(size=(WIDTH_PX, HEIGHT_PX)):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax>"
        f"<ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in BOXES.items()
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def export_roboflow_coco(root, split, name):
    write_image(root / split / f"{name}.jpg")
    write_file(root / split / "_annotations.coco.json", build_coco(f"{name}.jpg", "polygon"))


def export_cvat_coco(root, split, name):
    write_image(root / "images" / split.title() / f"{name}.jpg")
    write_file(root / "annotations" / f"instances_{split.title()}.json", build_coco(f"{name}.jpg", "runs"))


def export_label_studio_coco(root, split, name):
    write_image(root / split / "images" / f"{name}.JPG")
    write_file(root / split / "result.json", build_coco(f"C:\\Users\\ann\\images\\1/{name}.JPG"))


def export_flat_coco(root, split, name):
    write_image(root / "images" / f"{name}.jpg")
    write_file(root / f"{split}.json", build_coco(f"{name}.jpg"))


def export_roboflow_yolo(root, split, name):
    write_image(root / split / "images" / f"{name}.jpg")
    write_file(root / split / "labels" / f"{name}.txt", YOLO_POLYGONS)
    write_file(root / "data.yaml", "train: ../train/images\nnc: 2\nnames: ['soy', 'weed']\n")
    write_file(root / "README.roboflow.txt", "exported via roboflow.com")


def export_ultralytics_yolo(root, split, name):
    write_image(root / "images" / split / f"{name}.png")
    write_file(root / "labels" / split / f"{name}.txt", YOLO_BOXES)
    write_file(root / "farm.yaml", "names:\n  1: weed\n  0: soy\n")


def export_cvat_yolo(root, split, name):
    write_image(root / f"obj_{split}_data" / f"{name}.jpg")
    write_file(root / f"obj_{split}_data" / f"{name}.txt", YOLO_BOXES)
    write_file(root / "obj.names", "soy\nweed\n")
    write_file(root / f"{split}.txt", f"data/obj_{split}_data/{name}.jpg\n")


def export_notepad_yolo(root, split, name):
    write_image(root / split / f"{name}.jpeg")
    write_file(root / split / f"{name}.TXT", "\ufeff" + YOLO_BOXES.replace(" ", "\t").replace("\n", " \r\n\r\n"))
    write_file(root / split / "Classes.txt", "\ufeffsoy\r\nweed\r\n\r\n")
    write_file(root / split / f"._{name}.jpeg", "macOS leaves these in archives")


def export_labelimg_voc(root, split, name):
    write_image(root / split / f"{name}.jpg")
    write_file(root / split / f"{name}.xml", build_voc(size=(0, 0)))


def export_cvat_voc(root, split, name):
    write_image(root / "JPEGImages" / f"{name}.jpg")
    write_file(root / "Annotations" / f"{name}.xml", build_voc())
    write_file(root / "ImageSets" / "Main" / f"{split}.txt", f"{name}\n")


def export_cvat_masks(root, split, name):
    write_image(root / "JPEGImages" / f"{name}.jpg")
    colours = np.array([(0, 0, 0), (61, 245, 61), (250, 50, 83)], np.uint8)
    write_mask(root / "SegmentationClass" / f"{name}.png", colours[build_class_map()])
    write_mask(root / "SegmentationObject" / f"{name}.png", colours[build_class_map()] // 2)
    write_file(
        root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nsoy:61,245,61::\nweed:250,50,83::"
    )
    write_file(root / "ImageSets" / "Segmentation" / f"{split}.txt", f"{name}\n")


def export_roboflow_masks(root, split, name):
    write_image(root / split / f"{name}.jpg")
    write_mask(root / split / f"{name}_mask.png", build_class_map())
    write_file(root / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, soy\n2, weed\n")


def export_plain_masks(root, split, name):
    write_image(root / split / "images" / f"{name}.png")
    write_mask(root / split / "masks" / f"{name}.png", build_class_map())
    write_file(root / "classes.txt", "soy\nweed\n")


def build_labelme(file_name, shapes=None, flags=None):
    default_shapes = [
        {"label": "soy", "points": [[24, 20], [8, 4]], "shape_type": "rectangle", "group_id": None},
        {"label": "weed", "points": [[40, 20], [72, 20], [72, 36], [40, 36]], "shape_type": "polygon"},
        {"label": "_background_", "points": [[0, 0], [4, 4]], "shape_type": "rectangle"},
    ]
    document = {"flags": flags or {}, "shapes": default_shapes if shapes is None else shapes, "imagePath": file_name}
    return json.dumps(document | {"imageData": None, "imageWidth": WIDTH_PX, "imageHeight": HEIGHT_PX})


def export_labelme_json(root, split, name):
    write_image(root / split / f"{name}.jpg")
    write_file(root / split / f"{name}.json", build_labelme(f"{name}.jpg"))


def export_separate_labelme_json(root, split, name):
    write_image(root / "images" / split / f"{name}.jpg")
    write_file(root / "labels" / split / f"{name}.json", build_labelme(f"..\\..\\images\\{split}\\{name}.jpg"))


def export_labelme_masks(root, split, name):
    write_image(root / split / "images" / f"{name}.jpg")
    write_mask(root / split / "masks" / f"{name}.png", build_class_map())
    write_file(root / "labels.txt", "__ignore__\n_background_\nsoy\nweed\n")


def export_labelme_voc(root, split, name):
    for directory in ("JPEGImages", "SegmentationClassVisualization", "SegmentationObjectVisualization"):
        write_image(root / split / directory / f"{name}.jpg")
    image = Image.fromarray(build_class_map())
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    (root / split / "SegmentationClass").mkdir(exist_ok=True)
    image.save(root / split / "SegmentationClass" / f"{name}.png")
    write_file(root / split / "class_names.txt", "_background_\nsoy\nweed")


EXPORTERS = [
    *(export_labelme_json, export_separate_labelme_json, export_labelme_masks, export_labelme_voc),
    *(export_roboflow_coco, export_cvat_coco, export_label_studio_coco, export_flat_coco),
    *(export_roboflow_yolo, export_ultralytics_yolo, export_cvat_yolo, export_notepad_yolo),
    *(export_labelimg_voc, export_cvat_voc, export_cvat_masks, export_roboflow_masks, export_plain_masks),
]
