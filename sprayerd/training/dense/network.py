"""The network of `dense`: MobileNetV4 with a lightweight head."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sprayerd.training.backbones import IMAGENET_MEAN_RGB, IMAGENET_STD_RGB, create_timm_model
from sprayerd.training.loop import select_device

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
STRIDE_PX = 8  # of the finest feature map
BLOCKS_PER_STAGE = 4  # of six at strides 16 and 32; the rest added latency without improving recall
HEAD_CHANNELS = 32
WEIGHT_LEVEL_COUNT = 64  # on each side of zero, in the 8-bit graph


def build_conv_block(input_channels: int, output_channels: int, kernel_size: int = 1, groups: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(input_channels, output_channels, kernel_size, padding=kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


def build_output_layer(input_channels: int, class_count: int, cell_px: int) -> list[nn.Module]:
    """Each feature cell predicts the logits of all the output cells that it covers."""
    upscale_factor = STRIDE_PX // cell_px
    layer = nn.Conv2d(input_channels, (1 + class_count) * upscale_factor**2, 1)
    return [layer, nn.PixelShuffle(upscale_factor)] if upscale_factor > 1 else [layer]


def build_raw_pixel_stem(stem: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Sequential:
    """Convert `stem` to BGRA byte input, with the constant alpha channel subtracting the ImageNet mean.

    Frames then need no normalisation, and ONNX Runtime's fast integer kernel requires four channels.
    """
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (IMAGENET_MEAN_RGB, IMAGENET_STD_RGB))
    rgb = stem.weight.detach() / std
    weights = torch.cat([rgb.flip(1), -(rgb * mean).sum(1, keepdim=True)], 1) / 255
    # Quantized as in the 8-bit graph and frozen, so that later layers adapt to the rounding error.
    quantization_step = weights.abs().amax((1, 2, 3), keepdim=True) / WEIGHT_LEVEL_COUNT
    raw_stem = nn.Conv2d(4, stem.out_channels, 3, stride=2, padding=1, bias=False)
    raw_stem.weight.data = (weights / quantization_step).round() * quantization_step
    return nn.Sequential(fuse_conv_bn_eval(raw_stem.eval(), norm.eval()), nn.ReLU(inplace=True)).requires_grad_(False)


class DenseNetwork(nn.Module):
    """Map BGRA values from 0 to 255 to soil and class logits for cells of `cell_px`."""

    def __init__(self, class_count: int, pretrained: bool, cell_px: int = STRIDE_PX) -> None:
        super().__init__()
        backbone = create_timm_model(BACKBONE, pretrained)
        self.stride_8_stage = nn.Sequential(
            build_raw_pixel_stem(backbone.conv_stem, backbone.bn1), *backbone.blocks[:2]
        )
        self.stride_16_stage = backbone.blocks[2][:BLOCKS_PER_STAGE]
        self.stride_32_stage = nn.Sequential(backbone.blocks[3][:BLOCKS_PER_STAGE], build_conv_block(128, 96))
        self.context = nn.Sequential(build_conv_block(96, 96, 3, groups=96), build_conv_block(96, HEAD_CHANNELS))
        self.detail = build_conv_block(64, HEAD_CHANNELS)
        self.head = nn.Sequential(
            build_conv_block(HEAD_CHANNELS, HEAD_CHANNELS, 3, groups=HEAD_CHANNELS),
            build_conv_block(HEAD_CHANNELS, 32),
            *build_output_layer(32, class_count, cell_px),
        )
        for layer in self.modules():
            # On a CPU, the gradient of these few weights takes longer than all the rest together.
            if isinstance(layer, nn.Conv2d) and layer.kernel_size == (5, 5) and select_device().type == "cpu":
                layer.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_logits(*self.extract_feature_maps(pixels))

    def extract_feature_maps(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the feature maps at strides 8, 16 and 32."""
        fine = self.stride_8_stage(pixels)
        medium = self.stride_16_stage(fine)
        return fine, medium, self.stride_32_stage(medium)

    def compute_logits(self, fine: Tensor, medium: Tensor, coarse: Tensor) -> Tensor:
        coarse = medium + functional.interpolate(coarse, scale_factor=2)
        logits: Tensor = self.head(self.detail(fine) + functional.interpolate(self.context(coarse), scale_factor=2))
        return logits


def predict_probabilities(network: nn.Module, images: Tensor) -> Tensor:
    logits: Tensor = network(images.permute(0, 3, 1, 2).float())
    return logits.float().softmax(1)
