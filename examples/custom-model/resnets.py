"""Residual networks (He et al., 2016) for small images, as mecfl plug-ins.

A plug-in is a function of one example's shape and the number of outputs. It returns a module that
maps a batch of scaled examples to logits.
"""

from torch import Tensor, nn


def build_resnet18(shape: tuple[int, ...], output_count: int) -> nn.Module:
    return build_resnet(shape[0], [64, 64, 128, 128, 256, 256, 512, 512], output_count)


def build_small_resnet(shape: tuple[int, ...], output_count: int) -> nn.Module:
    return build_resnet(shape[0], [8, 16], output_count)


def build_resnet(in_channels: int, block_channels: list[int], output_count: int) -> nn.Module:
    return nn.Sequential(
        build_convolution(in_channels, block_channels[0], 3, 1),
        nn.ReLU(),
        *map(ResidualBlock, [block_channels[0], *block_channels], block_channels),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(block_channels[-1], output_count),
    )


def build_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    )


class ResidualBlock(nn.Module):
    """A block that changes the number of channels also halves the height and the width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.path = nn.Sequential(
            build_convolution(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            build_convolution(out_channels, out_channels, 3, 1),
        )
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else build_convolution(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()
