"""Box coding and NMS of region proposals. Boxes are (left, top, right, bottom) in pixels."""

import torch
from torch import Tensor

STANDARD_NMS_IOU = 0.7
DUAL_NMS_IOUS = (0.30, 0.85)
DELTA_STDS = (0.1, 0.2)  # of offsets and log sizes; normalises the regression targets to about 1
MAX_LOG_SCALE = 4.0


def encode_boxes(boxes: Tensor, references: Tensor) -> Tensor:
    (centre, size), (reference_centre, reference_size) = _get_centre_and_size(boxes), _get_centre_and_size(references)
    return torch.cat(
        [(centre - reference_centre) / reference_size / DELTA_STDS[0], (size / reference_size).log() / DELTA_STDS[1]],
        -1,
    )


def decode_boxes(deltas: Tensor, references: Tensor) -> Tensor:
    centre, size = _get_centre_and_size(references)
    centre = centre + deltas[..., :2] * DELTA_STDS[0] * size
    half_size = size * (deltas[..., 2:] * DELTA_STDS[1]).clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centre - half_size, centre + half_size], -1)


def compute_pairwise_iou(first_boxes: Tensor, second_boxes: Tensor) -> Tensor:
    """Leading dimensions are broadcast."""
    left, top, right, bottom = first_boxes[..., None, :].unbind(-1)
    x0, y0, x1, y1 = second_boxes[..., None, :, :].unbind(-1)
    intersection = (right.minimum(x1) - left.maximum(x0)).relu() * (bottom.minimum(y1) - top.maximum(y0)).relu()
    return intersection / ((right - left) * (bottom - top) + (x1 - x0) * (y1 - y0) - intersection + 1e-6)


def select_proposals(boxes: Tensor, scores: Tensor, proposal_count: int, dual_nms: bool) -> Tensor:
    """Return the indices of `proposal_count` boxes per image, selected by greedy NMS.

    With `dual_nms`, a score is unchanged below the first IoU threshold, scaled by 1 − IoU between the two, and zeroed
    above the second. The count is fixed so that the loop unrolls into the ONNX graph.
    """
    iou = compute_pairwise_iou(boxes, boxes)
    low_iou, high_iou = DUAL_NMS_IOUS if dual_nms else (STANDARD_NMS_IOU, STANDARD_NMS_IOU)
    factors = ((1 - iou * (iou >= low_iou)) * (iou <= high_iou)).flatten(0, 1)
    row_offsets = torch.arange(scores.shape[0], device=scores.device) * scores.shape[1]
    selected_indices = []
    for _ in range(proposal_count):
        selected_indices.append(scores.argmax(1))
        scores = scores * factors.index_select(0, row_offsets + selected_indices[-1])
    return torch.stack(selected_indices, 1)


def _get_centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
