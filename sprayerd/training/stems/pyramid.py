"""Liu et al.'s network: one dilated stack, shared by the levels of a Gaussian pyramid."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sprayerd.detectors.plant_detections import STRIDE_PX

LEVEL_COUNT = 3
LAYER_COUNT = 11
DILATION = 4
STACK_CHANNEL_COUNT = 16  # not specified in the paper
NEIGHBOURHOOD_PX = 15
# Parameters of the fast local Laplacian filter (Aubry et al., 2014).
INTENSITY_SAMPLE_COUNT = 6
DETAIL_SIGMA = 0.15
DETAIL_GAIN = 1.0


def downsample_planes(planes: Tensor) -> Tensor:
    """Return the next Gaussian pyramid level; the three 2×2 means form a binomial filter."""
    padded = functional.pad(planes, (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), 2, 1), 2)


def upsample_planes(planes: Tensor) -> Tensor:
    return functional.interpolate(planes, scale_factor=2, mode="bilinear")


def apply_local_laplacian(grey: Tensor) -> Tensor:
    """Amplify fine detail and preserve strong edges. Values are from 0 to 1."""
    samples = torch.linspace(0, 1, INTENSITY_SAMPLE_COUNT, device=grey.device).view(1, -1, 1, 1)
    difference = grey - samples
    remapped = grey + DETAIL_GAIN * difference * torch.exp(-(difference * difference) / (2 * DETAIL_SIGMA**2))
    bands = []
    for _ in range(LEVEL_COUNT):
        weights = (1 - (grey - samples).abs() * (INTENSITY_SAMPLE_COUNT - 1)).relu()
        grey, coarser = downsample_planes(grey), downsample_planes(remapped)
        bands.append((weights * (remapped - upsample_planes(coarser))).sum(1, keepdim=True))
        remapped = coarser
    for band in reversed(bands):
        grey = upsample_planes(grey) + band
    return grey


def normalise_locally(planes: Tensor) -> Tensor:
    def compute_local_mean(values: Tensor) -> Tensor:
        row_means = functional.avg_pool2d(values, (1, NEIGHBOURHOOD_PX), 1, (0, NEIGHBOURHOOD_PX // 2))
        return functional.avg_pool2d(row_means, (NEIGHBOURHOOD_PX, 1), 1, (NEIGHBOURHOOD_PX // 2, 0))

    centred = planes - compute_local_mean(planes)
    return centred * torch.rsqrt(compute_local_mean((centred * centred).mean(1, keepdim=True)) + 1e-3)


class PyramidBackbone(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.stack = nn.Sequential()
        for layer_index in range(LAYER_COUNT):
            convolution = nn.Conv2d(
                STACK_CHANNEL_COUNT if layer_index else 3, STACK_CHANNEL_COUNT, 3, padding=DILATION, dilation=DILATION
            )
            nn.init.orthogonal_(convolution.weight, gain=1.2)  # 11 tanh layers do not converge with the default
            self.stack.extend([convolution, nn.Tanh()])
        self.fusion = nn.Sequential(
            nn.Conv2d(LEVEL_COUNT * STACK_CHANNEL_COUNT, channel_count, 1, bias=False),
            nn.BatchNorm2d(channel_count),
            nn.ReLU(),
        )

    def forward(self, images: Tensor) -> Tensor:
        planes = images.float().permute(0, 3, 1, 2) / 255
        grey = planes.mean(1, keepdim=True)
        level = planes + apply_local_laplacian(grey) - grey
        features = []
        for index in range(LEVEL_COUNT):
            # Equivalent to upsampling each level and then average-pooling to STRIDE_PX.
            features.append(functional.avg_pool2d(self.stack(normalise_locally(level)), STRIDE_PX >> index))
            level = downsample_planes(level)
        fused: Tensor = self.fusion(torch.cat(features, 1))
        return fused
