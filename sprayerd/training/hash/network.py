"""The networks of `hash`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sprayerd.training.backbones import ImageNetNormalisation

SIDE_PX = 208
FEATURE_COUNT = 256
PAPER_FEATURE_COUNT = 4096


def build_paper_backbone() -> nn.Sequential:
    """Build Jiang et al.'s four convolutions and first dense layer. The paper specifies no padding."""

    def build_stage(input_channels: int, output_channels: int) -> list[nn.Module]:
        return [nn.Conv2d(input_channels, output_channels, 3), nn.ReLU(), nn.MaxPool2d(3, 2)]

    layers = [
        *build_stage(3, 32),
        ResponseNorm(32),
        *build_stage(32, 64),
        *build_stage(64, 128),
        *build_stage(128, 256),
    ]
    layers.insert(-1, ResponseNorm(256))
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # activations vanish with torch's default initialisation
    return nn.Sequential(
        ImageNetNormalisation(), *layers, nn.Flatten(), nn.Linear(256 * 10 * 10, PAPER_FEATURE_COUNT), nn.ReLU()
    )


class ResponseNorm(nn.Module):
    """Local response normalisation with AlexNet's constants. torch's own layer is slow, and exports as branches."""

    window: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        index = torch.arange(channel_count)
        self.register_buffer("window", ((index[:, None] - index).abs() <= 2).float()[..., None, None])

    def forward(self, maps: Tensor) -> Tensor:
        inverse_root = torch.rsqrt(2 + 1e-4 * functional.conv2d(maps * maps, self.window))
        return maps * inverse_root * inverse_root.sqrt()


class HashNetwork(nn.Module):
    """Outputs each image's feature vector and, unless `bit_count` is 0, its hash layer activations."""

    def __init__(
        self, backbone: nn.Module, input_feature_count: int, bit_count: int, class_count: int, use_paper_settings: bool
    ) -> None:
        super().__init__()
        self.backbone = backbone
        # Without ReLU, the features better separate species that are absent from training.
        self.dense = nn.Sequential(
            nn.Linear(input_feature_count, FEATURE_COUNT),
            nn.ReLU() if use_paper_settings else nn.BatchNorm1d(FEATURE_COUNT),
        )
        self.dropout = nn.Dropout(0.1)
        self.set_hash_layer(bit_count, class_count)

    def set_hash_layer(self, bit_count: int, class_count: int) -> None:
        self.bit_count = bit_count
        self.hash = nn.Sequential(nn.Linear(FEATURE_COUNT, bit_count), nn.Sigmoid()) if bit_count else nn.Identity()
        self.classifier = nn.Linear(bit_count or FEATURE_COUNT, class_count)

    def compute_logits(self, features: Tensor) -> Tensor:
        activations = self.hash(self.dropout(features))
        # Rescale to [-2, 2], since the sigmoid's small slope attenuates the backbone's gradient.
        logits: Tensor = self.classifier(4 * activations - 2 if self.bit_count else activations)
        return logits

    def extract_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.dense(self.backbone(images))
        return features

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.extract_features(images)
        return (functional.normalize(features), *([self.hash(features)] if self.bit_count else []))
