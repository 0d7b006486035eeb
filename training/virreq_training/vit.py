"""The parts of a vision transformer that SAN's two halves share, and CLIP's image encoder made of them."""

from typing import Annotated, Any

import torch
from open_clip.transformer import QuickGELU
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import interpolate, scaled_dot_product_attention

Size = Annotated[int, Field(ge=1, le=4096)]


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """(batch, tokens, width) to (batch, heads, tokens, width / heads)."""
    return torch.unflatten(tokens, 2, (heads, -1)).transpose(1, 2)


def to_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT


class Attention(nn.Module):
    """A module of its own, as `Positions` is, so that the export can swap it for the form that a graph runs fastest."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        query, key, value = (split_heads(each, heads) for each in (query, key, value))
        return scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Positions(nn.Module):
    def forward(self, grid: Tensor, rows: int, columns: int) -> Tensor:
        """Resize (side, side, width) embeddings to (rows * columns, width)."""
        return to_tokens(interpolate(grid.permute(2, 0, 1)[None], (rows, columns), mode="bicubic"))[0]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: nn.Module, eps: float) -> None:
        super().__init__()
        self.heads, self.attention, self.activation = heads, Attention(), activation
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, projected: tuple[Tensor, Tensor, Tensor] | None = None) -> Tensor:
        """`projected` is `project(x)`, if the caller has it already."""
        return self._finish(x, self.attention(*(projected or self.project(x)), self.heads))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.norm1(x)
        return self.query(normed), self.key(normed), self.value(normed)

    def shadow(self, shadows: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """Tokens that read others and themselves, and that nothing reads. `bias` is (batch, heads, shadows, others)."""
        query, own_key, own_value, keys, values = (
            split_heads(each, self.heads) for each in (*self.project(shadows), keys, values)
        )
        query = query * query.shape[3] ** -0.5
        weights = torch.cat([(query * own_key).sum(3, keepdim=True), query @ keys.mT + bias], 3).softmax(3)
        mixed = weights[..., :1] * own_value + weights[..., 1:] @ values
        return self._finish(shadows, mixed.transpose(1, 2).flatten(2))

    def _finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.out(mixed)
        return x + self.fc2(self.activation(self.fc1(self.norm2(x))))  # type: ignore[no-any-return]


def heads_divide(config: Any) -> Any:
    if config.width % config.heads:
        raise ValueError("the width is a multiple of the heads")
    return config


class Tower(BaseModel):
    """The sizes of a CLIP image encoder."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    width: Size
    layers: int = Field(ge=4, le=64, multiple_of=4)
    heads: Size
    patch: int = Field(default=16, ge=1, le=64)
    grid: int = Field(default=14, ge=1, le=256)  # the side of its position embedding

    _heads_divide = model_validator(mode="after")(heads_divide)


class ClipTower(nn.Module):
    """OpenAI's, for any number of patches. SAN runs its blocks one by one."""

    def __init__(self, sizes: Tower, text_width: int) -> None:
        super().__init__()
        width = sizes.width
        self.patches = nn.Conv2d(3, width, sizes.patch, sizes.patch, bias=False)
        self.class_token = nn.Parameter(torch.randn(width) * width**-0.5)
        self.positions = nn.Parameter(torch.randn(1 + sizes.grid**2, width) * width**-0.5)
        self.grid, self.resize = sizes.grid, Positions()
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, sizes.heads, QuickGELU(), 1e-5) for _ in range(sizes.layers))
        self.projection = nn.Linear(width, text_width, bias=False)

    def embed(self, images: Tensor, rows: int, columns: int) -> Tensor:
        """Normalised images, seen as so many patches, to layer 0: [CLS], then the patches row by row."""
        side = self.patches.stride[0]
        patches = to_tokens(self.patches(interpolate(images, (rows * side, columns * side), mode="bilinear")))
        patches = patches + self.resize(self.positions[1:].reshape(self.grid, self.grid, -1), rows, columns)
        first = (self.class_token + self.positions[0]).expand(images.shape[0], 1, -1)
        tokens: Tensor = self.first_norm(torch.cat([first, patches], 1))
        return tokens
