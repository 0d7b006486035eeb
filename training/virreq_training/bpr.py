"""Boundary Patch Refinement (Tang and colleagues, 2021): a small network redraws a coarse mask inside one patch."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle

from virreq_sdk.models.bpr import Settings
from virreq_training.encoders import Encoder, EncoderName, conv_norm_relu

STRIDES = (2, 4, 8)  # of the encoder's maps
WIDENINGS = (1, 2, 3, 4)  # of the U-Net at those strides, and at 16


class BprConfig(Settings):
    model_config = ConfigDict(extra="forbid", frozen=True)

    family: Literal["bpr"] = "bpr"
    encoder: EncoderName = "resnet18"
    width: int = Field(default=32, ge=1, le=1024)  # at stride 2


class Bpr(nn.Module):
    """A U-Net that also reads an encoder's first stages. Its last layer gives each cell its four pixels' logits."""

    def __init__(self, config: BprConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config.encoder, STRIDES)
        widths = [config.width * factor for factor in WIDENINGS]
        self.downs = nn.ModuleList(conv_norm_relu(*pair, 3, stride=2) for pair in pairwise([5, *widths]))
        self.hints = nn.ModuleList(conv_norm_relu(*pair, 1) for pair in zip(self.encoder.widths, widths, strict=False))
        self.likeness = nn.ModuleList(nn.Conv2d(1, width, 1, bias=False) for width in widths[: len(STRIDES)])
        self.mixes = nn.ModuleList(conv_norm_relu(width, width, 3) for width in widths)
        self.laterals = nn.ModuleList(conv_norm_relu(*pair, 1) for pair in pairwise(widths[::-1]))
        self.ups = nn.ModuleList(conv_norm_relu(width, width, 3) for width in widths[-2::-1])
        self.output = nn.Conv2d(config.width, 4, 1)

    def forward(self, patches: Tensor) -> Tensor:
        """(patches, 4, side, side) RGB and the coarse mask, all from 0 to 255, to (patches, side, side) logits."""
        maps, mask, x = self.encoder(patches[:, :3]), patches[:, 3:] / 255, patches / 127.5 - 1
        x, skips = torch.cat([x, likeness(x[:, :3], mask)], 1), []
        for level, (down, mix) in enumerate(zip(self.downs, self.mixes, strict=True)):
            x = down(x)
            if level < len(maps):
                mask = avg_pool2d(mask, 2)
                x = x + self.hints[level](maps[level]) + self.likeness[level](likeness(maps[level], mask))
            skips.append(x := mix(x))
        for lateral, up, skip in zip(self.laterals, self.ups, skips[-2::-1], strict=True):
            x = up(skip + interpolate(lateral(x), scale_factor=2, mode="bilinear"))
        return torch.squeeze(pixel_shuffle(self.output(x), 2), 1)


def likeness(maps: Tensor, mask: Tensor) -> Tensor:
    """Whether each cell is more like the mean inside the mask (up to 1) or the mean outside it (down to -1).

    Convolutions take very long to learn such a comparison by themselves.
    """
    cells, sides = maps.flatten(2), torch.cat([mask, 1 - mask], 1).flatten(2)
    inside, outside = ((sides / (sides.sum(2, keepdim=True) + 1)) @ cells.mT).float().split(1, 1)
    direction = (inside - outside) / ((inside - outside).square().sum(2, keepdim=True) + 0.01)
    along = direction @ cells - (direction * (inside + outside) / 2).sum(2, keepdim=True)
    return torch.tanh(2 * along).reshape(mask.shape)
