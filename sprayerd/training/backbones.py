"""Pretrained networks from the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from sprayerd.detectors.plant_detections import STRIDE_PX
from sprayerd.errors import SprayerError

DEFAULT_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
TORCHVISION_NAMES = {"alexnet": "alexnet", "googlenet": "googlenet", "shufflenet": "shufflenet_v2_x1_0"}
PROBE_PX = 224
FROZEN_WEIGHT_FRACTION = 0.036  # up to stride 8 in the default backbone

# timm warns about unused classifier weights.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class ImageNetNormalisation(nn.Module):
    """Convert batch × height × width × BGR bytes to ImageNet-normalised RGB channels."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN_RGB).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD_RGB).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        channels_first = images.float().permute(0, 3, 1, 2)
        rgb = channels_first.flip(1) if self.training else channels_first[:, [2, 1, 0]]
        return (rgb - self.mean) / self.std


def build_pooled_backbone(name: str, pretrained: bool, side_px: int) -> tuple[nn.Module, int]:
    """Return a network that outputs one feature vector per image, and the vector's length."""
    if name in TORCHVISION_NAMES:
        encoder = _create_torchvision_model(name, pretrained)
        if name == "alexnet":
            encoder.classifier[-1] = nn.Identity()
        else:
            encoder.fc = nn.Identity()
    else:
        with _wrap_timm_errors(name):
            size_options = {"img_size": side_px, "dynamic_img_pad": True} if name.startswith("vit_") else {}
            encoder = create_timm_model(name, pretrained, num_classes=0, **size_options)
    backbone = nn.Sequential(ImageNetNormalisation(), _freeze_depthwise_layers(encoder) if pretrained else encoder)
    return backbone, _run_on_blank_image(backbone, side_px).shape[1]


class FeatureMapBackbone(nn.Module):
    """A feature map at STRIDE_PX, fused from finer and coarser stages."""

    def __init__(self, name: str, pretrained: bool, channel_count: int) -> None:
        super().__init__()
        self.normalise = ImageNetNormalisation()
        self.encoder = _build_feature_stages(name, pretrained)
        if pretrained:
            _freeze_depthwise_layers(self.encoder)
        stages = _run_on_blank_image(nn.Sequential(self.normalise, self.encoder), PROBE_PX)
        channel_counts = [stage.shape[1] for stage in ([stages] if isinstance(stages, Tensor) else stages)]
        self.laterals = nn.ModuleList(
            nn.Conv2d(stage_channel_count, channel_count, 1, bias=False) for stage_channel_count in channel_counts
        )
        self.fusion = nn.Sequential(
            nn.BatchNorm2d(channel_count),
            nn.ReLU(),
            nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False),
            nn.BatchNorm2d(channel_count),
            nn.ReLU(),
        )

    def freeze_first_layers(self) -> None:
        """These layers take a third of each step's time, and their pretrained weights need no fine-tuning."""
        weights = list(self.encoder.parameters())
        cumulative_sizes = np.cumsum([weight.numel() for weight in weights])
        for weight in weights[: np.searchsorted(cumulative_sizes, FROZEN_WEIGHT_FRACTION * cumulative_sizes[-1])]:
            weight.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        stages = self.encoder(self.normalise(images))
        size = (images.shape[1] // STRIDE_PX, images.shape[2] // STRIDE_PX)
        merged = sum(
            functional.interpolate(lateral(stage), size, mode="bilinear")
            for lateral, stage in zip(self.laterals, [stages] if isinstance(stages, Tensor) else stages, strict=True)
        )
        features: Tensor = self.fusion(merged)
        return features


def create_adamw(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), lr=1e-3, weight_decay=0.05, fused=True)


def _build_feature_stages(name: str, pretrained: bool) -> nn.Module:
    if name not in TORCHVISION_NAMES:
        with _wrap_timm_errors(name):
            stages: nn.Module = create_timm_model(name, pretrained, features_only=True, out_indices=(-3, -2, -1))
        return stages
    encoder = _create_torchvision_model(name, pretrained)
    if name == "alexnet":
        return nn.Sequential(*encoder.features[:-1])
    names = [child for child, _ in encoder.named_children()]
    last_index = names.index("inception4e" if name == "googlenet" else "stage3")
    return nn.Sequential(*list(encoder.children())[: last_index + 1])


def _create_torchvision_model(name: str, pretrained: bool) -> Any:
    options = {"aux_logits": False, "init_weights": not pretrained} if name == "googlenet" else {}
    try:
        return torchvision.models.get_model(
            TORCHVISION_NAMES[name], weights="DEFAULT" if pretrained else None, **({} if pretrained else options)
        )
    except OSError as error:
        raise SprayerError(
            f"could not download the pretrained weights of {name} from download.pytorch.org. Connect once, "
            "or pass --no-pretrained, which needs far more images."
        ) from error


@contextmanager
def _wrap_timm_errors(name: str) -> Iterator[None]:
    if not timm.is_model(name):
        raise SprayerError(f"there is no backbone {name!r}: give a timm model, or {', '.join(TORCHVISION_NAMES)}")
    try:
        yield
    except RuntimeError as error:
        raise SprayerError(f"{name} cannot be used as this method's backbone: {error}") from error


def _freeze_depthwise_layers(encoder: nn.Module) -> nn.Module:
    """On a CPU their gradients take longer than all others combined, and they have few parameters."""
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
            layer.requires_grad_(False)
    return encoder


@torch.no_grad()
def _run_on_blank_image(network: nn.Module, side_px: int) -> Any:
    output = network.eval()(torch.zeros(1, side_px, side_px, 3, dtype=torch.uint8))
    network.train()
    return output


IMAGENET_MEAN_RGB = (0.485, 0.456, 0.406)
IMAGENET_STD_RGB = (0.229, 0.224, 0.225)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise SprayerError(
            f"could not download the pretrained weights of {name} from huggingface.co. Connect once, "
            "or pass --no-pretrained, which needs far more images."
        ) from error
