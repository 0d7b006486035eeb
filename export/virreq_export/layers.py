"""Pieces that the exported modules share. They are written so that the CPU variant can recognise and fuse them."""

import math

import torch
from torch import Tensor, nn

IMAGENET_STATS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    """(height, width, 3) uint8 RGB to a (1, 3, height, width) network input."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(deviation).view(3, 1, 1)))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float().permute(2, 0, 1) - self.mean) * self.scale)[None]


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Multi-head attention on (batch, tokens, width)."""
    query, key, value = (each.unflatten(2, (heads, -1)) for each in (query, key, value))
    logits = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) * query.shape[3] ** -0.5
    weights = (logits if bias is None else logits + bias).softmax(-1)
    mixed: Tensor = weights @ value.permute(0, 2, 1, 3)
    return mixed.permute(0, 2, 1, 3).flatten(2)


def gelu(x: Tensor) -> Tensor:
    """In the order that ONNX Runtime fuses into one node. Opset 18 has no Gelu, and torch's own form stays five."""
    return x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A layer of its own for an (out, in) weight, so that slices and products of weights are stored, not traced."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


def split_qkv(weight: Tensor, bias: Tensor) -> nn.ModuleList:
    """Three products are faster than one that has to be cut in three afterwards."""
    return nn.ModuleList(linear(*pair) for pair in zip(weight.chunk(3), bias.chunk(3), strict=True))
