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


def stretch(grid: Tensor, rows: int, columns: int, mode: str) -> Tensor:
    """Resize (h, w, channels) to (rows * columns, channels), as two products: far faster than ONNX's Resize."""

    def matrix(old: int, new: int) -> Tensor:
        if mode == "antialiased":
            return _antialiased(old, new)
        identity = (torch.arange(old)[:, None] == torch.arange(old)).float()[None, None]
        return nn.functional.interpolate(identity, (new, old), mode=mode)[0, 0]

    taller = (matrix(grid.shape[0], rows) @ grid.flatten(1)).reshape(rows, grid.shape[1], grid.shape[2])
    return (matrix(grid.shape[1], columns) @ taller).flatten(0, 1)


def _antialiased(old: int, new: int) -> Tensor:
    """The (new, old) weights of PyTorch's antialiased bicubic filter, which TensorRT's Resize lacks."""
    centres = torch.arange(new).float() + 0.5
    step = old / (centres.max() + 0.5)
    away = ((torch.arange(old) + 0.5 - (centres * step)[:, None]) / step.clamp(min=1)).abs().clamp(max=2)
    near, far = (1.5 * away - 2.5) * away * away + 1, ((2.5 - 0.5 * away) * away - 4) * away + 2
    weights = torch.where(away < 1, near, far)
    return weights / weights.sum(1, keepdim=True)
