"""The paper's Type-II network: CondInst, with a class score that is conditioned on text."""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn.functional import interpolate

from virreq_sdk.errors import InputError
from virreq_sdk.probe_loop import CONTROLLER_PARTS, MASK_CHANNELS, OFFSET_UNIT, STRIDES
from virreq_sdk.sizing import Sizing
from virreq_training.encoders import Encoder, EncoderName, conv_norm_relu
from virreq_training.text import TEXT_WIDTH

PRIOR = 0.01  # every class score starts here
GROUP_WIDTH = 8  # channels in a group of the towers' norms: 32 groups at the paper's width


class CondInstConfig(BaseModel):
    """The defaults are the paper's for Cityscapes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    family: Literal["condinst"] = "condinst"
    encoder: EncoderName = "resnet50"
    stride_first: bool = False  # a ResNet's bottlenecks stride on their first convolution, as AdelaiDet's weights need
    width: int = Field(default=256, ge=GROUP_WIDTH, le=4096, multiple_of=GROUP_WIDTH)  # of the FPN and the towers
    tower_layers: int = Field(default=4, ge=1, le=16)
    mask_width: int = Field(default=128, ge=1, le=4096)
    mask_layers: int = Field(default=4, ge=0, le=16)
    sizing: Sizing = Sizing()


class HeadOutputs(NamedTuple):
    """`virreq_sdk.probe_loop.Heads` says what these are. Here each has the batch as its first axis."""

    classes: Tensor
    distances: Tensor
    centreness: Tensor
    controllers: Tensor
    mask_features: Tensor


def aligned_upsample(maps: Tensor, factor: int) -> Tensor:
    """CondInst's bilinear upsampling of the last two axes: output index i reads position i / factor - 1/2."""

    def weights(cells: int) -> Tensor:
        positions = (torch.arange(cells * factor, device=maps.device) / factor - 0.5).clamp(min=0)
        places = torch.arange(cells, device=maps.device).float()
        return (1 - (torch.minimum(positions, places[-1:])[:, None] - places).abs()).relu().to(maps.dtype)

    return weights(maps.shape[-2]) @ (maps @ weights(maps.shape[-1]).T)


def mask_logits(features: Tensor, controllers: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """The dynamic head: (n, 2 rows, 2 columns) logits at stride 4, from one image's (8, rows, columns) features.

    The n cells have (n, 169) controllers, (n, 2) centres as x and y in pixels, and (n,) strides.
    """
    shape = features.shape[1:]
    rows, columns = torch.meshgrid(*(torch.arange(side, device=features.device) for side in shape), indexing="ij")
    places = (torch.stack([columns, rows]).flatten(1) + 0.5) * STRIDES[0]
    offsets = (centres[:, :, None] - places) / (OFFSET_UNIT * strides[:, None, None])
    x = torch.cat([offsets.to(features.dtype), features.flatten(1).expand(len(centres), -1, -1)], dim=1)
    parts = controllers.split(list(CONTROLLER_PARTS), dim=1)
    for layer, (weight, bias) in enumerate(zip(parts[:3], parts[3:], strict=True)):
        x = torch.baddbmm(bias[..., None], weight.unflatten(1, (bias.shape[1], -1)), x.relu() if layer else x)
    return aligned_upsample(x[:, 0].unflatten(1, shape), 2)


class Pyramid(nn.Module):
    """The FPN: three maps of the encoder to five levels."""

    def __init__(self, widths: list[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(each, width, 1) for each in widths)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in widths)
        self.p6, self.p7 = (nn.Conv2d(width, width, 3, stride=2, padding=1) for _ in range(2))
        for conv in (module for module in self.modules() if isinstance(module, nn.Conv2d)):
            nn.init.kaiming_uniform_(conv.weight, a=1)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        sums = [lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]
        for level in (1, 0):
            sums[level] = sums[level] + interpolate(sums[level + 1], scale_factor=2.0, mode="nearest")
        levels = [output(x) for output, x in zip(self.outputs, sums, strict=True)]
        p6 = self.p6(levels[-1])
        return [*levels, p6, self.p7(p6.relu())]


class MaskBranch(nn.Module):
    def __init__(self, config: CondInstConfig) -> None:
        super().__init__()
        width = config.mask_width
        self.refine = nn.ModuleList(conv_norm_relu(config.width, width, 3) for _ in range(3))
        layers = (conv_norm_relu(width, width, 3) for _ in range(config.mask_layers))
        self.tower = nn.Sequential(*layers, nn.Conv2d(width, MASK_CHANNELS, 1))

    def forward(self, levels: list[Tensor]) -> Tensor:
        p3, p4, p5 = (refine(x) for refine, x in zip(self.refine, levels[:3], strict=True))
        features: Tensor = self.tower(p3 + aligned_upsample(p4, 2) + aligned_upsample(p5, 4))
        return features


class CondInst(nn.Module):
    def __init__(self, config: CondInstConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config.encoder, STRIDES[:3])
        if config.stride_first:
            _stride_first(self.encoder)
        self.pyramid = Pyramid(self.encoder.widths, config.width)
        self.class_tower, self.box_tower = _tower(config), _tower(config)
        self.box, self.centreness = _head_conv(config.width, 4), _head_conv(config.width, 1)
        self.controller = _head_conv(config.width, sum(CONTROLLER_PARTS))
        self.box_scales = nn.Parameter(torch.ones(len(STRIDES)))
        self.mask_branch = MaskBranch(config)
        self.text_projection, self.text_bias = nn.Linear(TEXT_WIDTH, config.width), nn.Linear(TEXT_WIDTH, 1)
        nn.init.zeros_(self.text_bias.weight)
        nn.init.constant_(self.text_bias.bias, math.log(PRIOR / (1 - PRIOR)))
        self.log_temperature = nn.Parameter(torch.tensor(0.0))

    def forward(self, images: Tensor) -> HeadOutputs:
        """`Encoder` says what images are. Pad them with `virreq_sdk.models.condinst.PAD_COLOUR`, as the SDK does."""
        levels = self.pyramid(self.encoder(images))
        boxes = [self.box_tower(x) for x in levels]
        return HeadOutputs(
            by_cell([self.class_tower(x) for x in levels]),
            by_cell([self.box(x) * scale for x, scale in zip(boxes, self.box_scales, strict=True)]).relu(),
            by_cell([self.centreness(x) for x in boxes])[..., 0],
            by_cell([self.controller(x) for x in boxes]),
            self.mask_branch(levels),
        )

    def queries(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """For (labels, 512) unit embeddings, vectors and biases: class logits are `classes @ vectors.T + biases`."""
        return self.text_projection(10 * embeddings) / self.log_temperature.exp(), self.text_bias(embeddings)[:, 0]


def by_cell(levels: list[Tensor]) -> Tensor:
    """Each level's (batch, channels, rows, columns) to one (batch, cells, channels)."""
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels], dim=1)


def _head_conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


def _tower(config: CondInstConfig) -> nn.Sequential:
    width, layers = config.width, nn.Sequential()
    for _ in range(config.tower_layers):
        layers.extend([_head_conv(width, width), nn.GroupNorm(width // GROUP_WIDTH, width), nn.ReLU(inplace=True)])
    return layers


def _stride_first(encoder: Encoder) -> None:
    blocks = [module for module in encoder.modules() if type(module).__name__ == "Bottleneck"]
    if not blocks:
        raise InputError(f"stride_first is for ResNets with bottlenecks, such as resnet50, not for {encoder.name}")
    for block in blocks:
        first, second = block.get_submodule("conv1"), block.get_submodule("conv2")
        first.stride, second.stride = second.stride, first.stride
