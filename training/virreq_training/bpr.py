"""Boundary Patch Refinement (Tang and colleagues, 2021): a small network redraws a coarse mask inside one patch."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle

from virreq_sdk.models.bpr import Settings
from virreq_training.encoders import conv_norm_relu

WIDENINGS = (1, 2, 3, 4)  # at strides 2, 4, 8 and 16


class BprConfig(Settings):
    model_config = ConfigDict(extra="forbid", frozen=True)

    family: Literal["bpr"] = "bpr"
    width: int = Field(default=32, ge=1, le=1024)  # at stride 2


class Bpr(nn.Module):
    """A U-Net. Its last layer gives each cell at stride 2 the logits of its four pixels."""

    def __init__(self, config: BprConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.width * factor for factor in WIDENINGS]
        self.downs = nn.ModuleList(
            nn.Sequential(conv_norm_relu(inputs, outputs, 3, stride=2), conv_norm_relu(outputs, outputs, 3))
            for inputs, outputs in pairwise([4, *widths])
        )
        self.laterals = nn.ModuleList(conv_norm_relu(wide, narrow, 1) for wide, narrow in pairwise(widths[::-1]))
        self.ups = nn.ModuleList(conv_norm_relu(width, width, 3) for width in widths[-2::-1])
        self.output = nn.Conv2d(config.width, 4, 1)

    def forward(self, patches: Tensor) -> Tensor:
        """(patches, 4, side, side) RGB and the coarse mask, all from 0 to 255, to (patches, side, side) logits."""
        x = patches / 127.5 - 1
        skips = [x := down(x) for down in self.downs]
        for lateral, up, skip in zip(self.laterals, self.ups, skips[-2::-1], strict=True):
            x = up(skip + interpolate(lateral(x), scale_factor=2, mode="bilinear"))
        return torch.squeeze(pixel_shuffle(self.output(x), 2), 1)
