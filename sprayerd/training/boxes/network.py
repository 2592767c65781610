"""Faster R-CNN on one map of stride 16."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from sprayerd.detectors.plant_detections import STRIDE_PX
from sprayerd.training.boxes.proposals import compute_pairwise_iou, decode_boxes, encode_boxes, select_proposals

CANDIDATE_COUNT = 300  # top-scoring anchors, before NMS
PROPOSAL_COUNT = 100
TRAINING_PROPOSAL_COUNT = 40
ANCHOR_IOUS = (0.3, 0.6)  # an anchor is negative below the lower IoU and positive from the upper IoU
PROPOSAL_IOU = 0.5
HARD_NEGATIVE_COUNT = 64  # per image
PADDING_LABEL = -1  # pads each image's labels to one length


class FasterRcnn(nn.Module):
    anchors_px: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        channel_count: int,
        class_count: int,
        anchors_px: NDArray[np.float32],
        dual_nms: bool,
        use_paper_settings: bool,
    ) -> None:
        super().__init__()
        self.backbone, self.dual_nms, self.roi_size = backbone, dual_nms, 7 if use_paper_settings else 5
        self.register_buffer("anchors_px", torch.from_numpy(anchors_px))
        self.proposal_head = nn.Sequential(
            nn.Conv2d(channel_count, channel_count, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channel_count, 5 * len(anchors_px), 1),
        )
        hidden_size, dropout = (1024, 0.5) if use_paper_settings else (256, 0.0)
        self.box_head = nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(channel_count * self.roi_size**2, hidden_size), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(hidden_size, hidden_size), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(hidden_size, 4 + 1 + class_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        """For one image, return a row per proposal: its normalised box, then the class probabilities."""
        features = self.backbone(images)
        proposals = self._generate_proposals(features, *self._score_anchors(features), PROPOSAL_COUNT)
        predictions = self._classify_proposals(features, proposals)[0]
        boxes = decode_boxes(predictions[:, :4], proposals[0]) / _compute_image_extent_px(features)
        return torch.cat([boxes, predictions[:, 4:].softmax(1)[:, 1:]], 1)

    def compute_loss(self, images: Tensor, boxes: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        """`class_weights` has one entry for the background and one per class."""
        features = self.backbone(images)
        anchors, outputs = self._score_anchors(features)
        with torch.no_grad():
            proposals = self._generate_proposals(features, anchors, outputs, TRAINING_PROPOSAL_COUNT)
            # Jittered ground-truth boxes give the second stage positive examples early in training.
            proposals = torch.cat([proposals, decode_boxes(torch.randn_like(boxes), boxes)], 1)
        predictions = self._classify_proposals(features, proposals)
        anchor_loss = _compute_anchor_loss(anchors, outputs, boxes)
        return anchor_loss + _compute_proposal_loss(proposals, predictions, boxes, labels, class_weights)

    def _score_anchors(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the anchor boxes and, per image and anchor, four deltas and an objectness logit."""
        ones = torch.ones_like(features[0, 0], dtype=torch.float32)
        centres = (torch.stack([ones.cumsum(1), ones.cumsum(0)], -1).reshape(-1, 1, 2) - 0.5) * STRIDE_PX
        anchors = torch.cat([centres - self.anchors_px / 2, centres + self.anchors_px / 2], -1).reshape(-1, 4)
        return anchors, self.proposal_head(features).float().permute(0, 2, 3, 1).reshape(features.shape[0], -1, 5)

    def _generate_proposals(self, features: Tensor, anchors: Tensor, outputs: Tensor, proposal_count: int) -> Tensor:
        min_anchor_count = 4 * 4 * len(self.anchors_px)  # for the smallest frame; topk needs a fixed count
        padded = functional.pad(outputs[..., 4].sigmoid(), (0, max(0, CANDIDATE_COUNT - min_anchor_count)))
        scores, top_indices = padded.topk(CANDIDATE_COUNT)
        top_indices = top_indices % anchors.shape[0]
        boxes = decode_boxes(_gather_rows(outputs, top_indices)[..., :4], anchors[top_indices])
        boxes = boxes.relu().minimum(_compute_image_extent_px(features))
        boxes = torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2] + 1)], -1)
        return _gather_rows(boxes, select_proposals(boxes, scores, proposal_count, self.dual_nms))

    def _classify_proposals(self, features: Tensor, proposals: Tensor) -> Tensor:
        image_indices = torch.ones_like(proposals[..., :1]).cumsum(0) - 1
        regions = torch.cat([image_indices, proposals], -1).flatten(0, 1)
        pooled = roi_align(features.float(), regions, self.roi_size, 1 / STRIDE_PX, sampling_ratio=1, aligned=True)
        predictions: Tensor = self.box_head(pooled).float()
        return predictions.reshape(proposals.shape[0], proposals.shape[1], -1)


def _compute_image_extent_px(features: Tensor) -> Tensor:
    """Return (width, height, width, height), using tensor operations to keep the exported size dynamic."""
    ones = torch.ones_like(features[0, 0], dtype=torch.float32)
    return torch.stack([ones[0].sum(), ones[:, 0].sum()]).repeat(2) * STRIDE_PX


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.gather(1, indices[..., None].expand(-1, -1, table.shape[2]))


def _compute_box_loss(deltas: Tensor, target_boxes: Tensor, references: Tensor) -> Tensor:
    total_loss = functional.smooth_l1_loss(deltas, encode_boxes(target_boxes, references), reduction="sum", beta=0.5)
    return total_loss / max(4, deltas.numel())


def _compute_anchor_loss(anchors: Tensor, outputs: Tensor, boxes: Tensor) -> Tensor:
    iou = compute_pairwise_iou(anchors, boxes)
    max_iou, matched_indices = iou.max(2)
    # Each plant's best anchor is positive, regardless of its IoU.
    is_best_anchor = torch.zeros_like(max_iou).scatter_add(1, iou.argmax(1), (iou.amax(1) > 0).float()) > 0
    is_positive = (max_iou >= ANCHOR_IOUS[1]) | is_best_anchor
    is_negative = (max_iou < ANCHOR_IOUS[0]) & ~is_best_anchor
    losses = functional.binary_cross_entropy_with_logits(outputs[..., 4], is_positive.float(), reduction="none")
    hard_negative_losses = (losses * is_negative).topk(HARD_NEGATIVE_COUNT).values
    objectness = (losses[is_positive].sum() + hard_negative_losses.sum()) / (
        is_positive.sum() + hard_negative_losses.numel() / 2
    )
    references = anchors.expand(len(boxes), -1, -1)
    target_boxes = _gather_rows(boxes, matched_indices)[is_positive]
    return objectness + _compute_box_loss(outputs[is_positive][:, :4], target_boxes, references[is_positive]) / 2


def _compute_proposal_loss(
    proposals: Tensor, predictions: Tensor, boxes: Tensor, labels: Tensor, class_weights: Tensor
) -> Tensor:
    max_iou, matched_indices = compute_pairwise_iou(proposals, boxes).max(2)
    is_positive = max_iou >= PROPOSAL_IOU
    is_valid = torch.cat([torch.ones_like(is_positive[:, : -labels.shape[1]]), labels != PADDING_LABEL], 1)
    class_loss = functional.cross_entropy(
        predictions[is_valid][:, 4:], ((labels.gather(1, matched_indices) + 1) * is_positive)[is_valid], class_weights
    )
    target_boxes = _gather_rows(boxes, matched_indices)[is_positive]
    return 2 * class_loss + _compute_box_loss(predictions[is_positive][:, :4], target_boxes, proposals[is_positive])
