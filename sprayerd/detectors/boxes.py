"""`boxes`: Faster R-CNN predicts a bounding box for each plant (Shang and Qi)."""

from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.non_maximum_suppression import suppress_non_maxima
from sprayerd.detectors.plant_detections import InstanceDetector, PlantDetection, compute_working_size_px, resize_to

NMS_IOU = 0.4


class BoxesDetector(InstanceDetector):
    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        size_px = compute_working_size_px(image, view, self.model.info)
        (rows,) = self.model.session.run(resize_to(image, size_px)[None])
        boxes, scores, labels = rows[:, :4], rows[:, 4:].max(1), rows[:, 4:].argmax(1)
        class_names = list(self.model.roles)
        detections = (
            PlantDetection(
                PlantAnnotation.from_box(class_names[labels[index]], boxes[index].tolist()), float(scores[index])
            )
            for index in suppress_non_maxima(boxes * (size_px * 2), scores, min_probability, NMS_IOU)
        )
        return [detection for detection in detections if detection.plant.has_area]


create_detector = BoxesDetector
