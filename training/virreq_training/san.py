"""SAN (Xu and colleagues, 2023): a small ViT beside a frozen CLIP proposes masks, and steers CLIP to name each."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import open_clip
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from virreq_sdk.models.san import STRIDE
from virreq_sdk.sizing import Sizing
from virreq_training.adapter import Adaptable, adapter_of
from virreq_training.text import TextModel
from virreq_training.vit import Block, ClipTower, Positions, Size, Tower, heads_divide, to_tokens

PATCH, GRID = 16, 40  # of the side network, and the side of its position embedding
FUSIONS = 4  # CLIP's layers that it reads: evenly spaced, from layer 0 to the split
CLIPS = {  # each one's image encoder, and the width of its embeddings
    "ViT-B-16": (Tower(width=768, layers=12, heads=12), 512),
    "ViT-B-32": (Tower(width=768, layers=12, heads=12, patch=32, grid=7), 512),
    "ViT-L-14-336": (Tower(width=1024, layers=24, heads=16, patch=14, grid=24), 768),
}
POOL_SPANS = {16: 1, 20: 3, 32: 2}  # by `clip_stride`: the most side patches, along an axis, under one of CLIP's
SIZES = ("small", "medium", "large")
TEMPLATES = (
    "a photo of a {}.",
    "This is a photo of a {}",
    "There is a {} in the scene",
    "There is the {} in the scene",
    "a photo of a {} in the scene",
    *(f"a photo of a {size} {{}}." for size in SIZES),
    *(f"This is a photo of a {size} {{}}." for size in SIZES),
    *(f"There is a {size} {{}} in the scene." for size in SIZES),
)


class SanConfig(Adaptable):
    """The defaults are the paper's base model."""

    family: Literal["san"] = "san"
    clip: Literal["ViT-B-16", "ViT-B-32", "ViT-L-14-336"] = "ViT-B-16"
    clip_stride: Literal[16, 20, 32] = 32  # the input's pixels along one of CLIP's patches
    tower: Tower | None = None  # an image encoder of other sizes in place of CLIP's, which starts at random
    width: Size = 240
    blocks: int = Field(default=8, ge=FUSIONS, le=64)
    heads: Size = 6
    queries: int = Field(default=100, ge=1, le=1024)
    head_width: Size = 256
    bias_per_head: bool = True
    bias_per_layer: bool = False
    sls: Literal["cls", "learned"] = "cls"  # how the [SLS] tokens start
    templates: tuple[Annotated[str, Field(pattern=r"\{\}")], ...] = Field(
        default=TEMPLATES, min_length=1, max_length=64
    )
    sizing: Sizing = Sizing(short_side=640, long_side=2560, enlarge=True)

    _heads_divide = model_validator(mode="after")(heads_divide)

    @property
    def text(self) -> TextModel:
        return TextModel(self.clip, self.templates)


class Proposals(NamedTuple):
    masks: Tensor  # (batch, proposals, rows, columns) logits at stride 16
    embeddings: Tensor  # (batch, proposals, width), whose products with unit text embeddings are class logits
    nothing: Tensor  # (batch, proposals) the logit of "no object"

    def logits(self, texts: Tensor) -> Tensor:
        """(batch, proposals, labels + 1), with "no object" last."""
        return torch.cat([self.embeddings @ texts.T, self.nothing[..., None]], 2)


class SideNetwork(nn.Module):
    def __init__(self, config: SanConfig, clip_width: int) -> None:
        super().__init__()
        width = config.width
        self.patches, self.resize = nn.Conv2d(3, width, PATCH, PATCH), Positions()
        self.queries, self.query_positions, self.positions = (
            nn.Parameter(0.02 * torch.randn(count, width)) for count in (config.queries, config.queries, GRID**2)
        )
        self.blocks = nn.ModuleList(Block(width, config.heads, nn.GELU(), 1e-6) for _ in range(config.blocks))
        self.fusions = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(clip_width, 1e-6), nn.Linear(clip_width, width)) for _ in range(FUSIONS)
        )
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, clip_maps: Sequence[Tensor]) -> list[Tensor]:
        """The queries and patches after each block. `clip_maps` are (batch, rows, columns, width)."""
        patches = self.patches(images)
        grid, queries = patches.shape[2:], self.queries.expand(images.shape[0], -1, -1)
        positions = torch.cat([self.query_positions, self.resize(self.positions.reshape(GRID, GRID, -1), *grid)])

        def fused(x: Tensor, index: int) -> Tensor:
            if index >= FUSIONS:
                return x
            maps = interpolate(self.fusions[index](clip_maps[index]).permute(0, 3, 1, 2), grid, mode="bilinear")
            return x + torch.cat([torch.zeros_like(queries), to_tokens(maps)], 1)

        states = [fused(torch.cat([queries, to_tokens(patches)], 1), 0)]
        for index, block in enumerate(self.blocks, 1):
            states.append(fused(block(states[-1] + positions), index))
        return states[1:]


class Head(nn.Module):
    def __init__(self, config: SanConfig, biases: int) -> None:
        super().__init__()
        width = config.head_width

        def mlp(outputs: int) -> nn.Sequential:
            hidden = nn.Linear(config.width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
            return nn.Sequential(*hidden, nn.Linear(width, outputs))

        self.count, self.biases = config.queries, biases
        self.query, self.pixel, self.attention = mlp(width), mlp(width), mlp(biases * width)
        self.scaling = nn.Linear(1, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Mask logits (batch, queries, patches), and attention biases (batch, patches, biases, queries)."""
        queries, patches = self.query(tokens[:, : self.count]), tokens[:, self.count :]
        masks = queries @ self.pixel(patches).mT
        # The last layer is linear, so it can act on the few queries instead of the many patches.
        *hidden, last = self.attention
        layer: Any = last
        scaled, width = queries * self.scaling.weight[0], queries.shape[2]
        vectors = (scaled[:, None] @ layer.weight.view(self.biases, width, width)).flatten(1, 2)
        offsets = (scaled @ layer.bias.view(self.biases, width).T).mT.flatten(1) + self.scaling.bias
        for step in hidden:
            patches = step(patches)
        return masks, torch.unflatten(patches @ vectors.mT + offsets[:, None], 2, (self.biases, self.count))


class San(nn.Module):
    mean: Tensor
    deviation: Tensor
    log_scale: Tensor

    def __init__(self, config: SanConfig) -> None:
        super().__init__()
        self.config = config
        sizes, text_width = config.tower or CLIPS[config.clip][0], CLIPS[config.clip][1]
        self.split = sizes.layers * 3 // 4
        self.bias_layers = sizes.layers - self.split if config.bias_per_layer else 1
        self.clip = ClipTower(sizes, text_width).requires_grad_(False)
        self.clip.positions.requires_grad_(True)
        self.side = SideNetwork(config, sizes.width)
        self.head = Head(config, self.bias_layers * (sizes.heads if config.bias_per_head else 1))
        self.sls = nn.Parameter(0.02 * torch.randn(config.queries, sizes.width)) if config.sls == "learned" else None
        self.nothing = nn.Parameter(torch.randn(text_width) * text_width**-0.5)
        self.adapter = adapter_of(config, text_width)
        self.register_buffer("log_scale", torch.tensor(math.log(100)))  # CLIP's own
        self.register_buffer("mean", 255 * torch.tensor(open_clip.OPENAI_DATASET_MEAN).view(3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(open_clip.OPENAI_DATASET_STD).view(3, 1, 1))

    def forward(self, images: Tensor, readouts: int = 1) -> Proposals:
        """For (batch, 3, height, width) RGB from 0 to 255: the proposals after each of the last `readouts` blocks."""
        images = (images - self.mean) / self.deviation
        grid = images.shape[2] // PATCH, images.shape[3] // PATCH
        coarse = images.shape[2] // self.config.clip_stride, images.shape[3] // self.config.clip_stride
        layers = [self.clip.embed(images, *coarse)]
        for block in list(self.clip.blocks)[: self.split]:
            layers.append(block(layers[-1]))
        maps = [torch.unflatten(layer[:, 1:], 1, coarse) for layer in layers[:: self.split // (FUSIONS - 1)]]
        masks, biases = zip(*map(self.head, self.side(images, maps)[-readouts:]), strict=True)

        bias = torch.unflatten(torch.cat(biases, 3), 1, grid)
        for axis, cells in enumerate(coarse, 1):
            bias = adaptive_max(bias, axis, cells, POOL_SPANS[self.config.clip_stride])
        shadows = self.recognise(layers[-1], bias.flatten(1, 2).permute(0, 2, 3, 1))
        embeddings = normalize(self.adapter(shadows).float(), dim=2) * self.log_scale.exp()
        nothing = (embeddings * normalize(self.nothing, dim=0)).sum(2)
        return Proposals(torch.unflatten(torch.cat(masks, 1), 2, grid), embeddings, nothing)

    def recognise(self, tokens: Tensor, bias: Tensor) -> Tensor:
        """CLIP's embedding of each [SLS] token, from its tokens at the split and (batch, biases, [SLS], patches)."""
        count, blocks = bias.shape[2], list[Any](self.clip.blocks)[self.split :]
        start = tokens[:, :1] if self.sls is None else self.sls.repeat(count // len(self.sls), 1)
        shadows, biases = start.expand(tokens.shape[0], count, -1), bias.chunk(self.bias_layers, 1)
        for index, block in enumerate(blocks):
            projected = _, keys, values = block.project(tokens)
            shadows = block.shadow(shadows, keys[:, 1:], values[:, 1:], biases[index % self.bias_layers])
            if block is not blocks[-1]:
                tokens = block(tokens, projected)
        embeddings: Tensor = self.clip.projection(self.clip.last_norm(shadows))
        return embeddings


def soft_masks(logits: Tensor) -> Tensor:
    """(proposals, rows, columns) logits at stride 16 to probabilities at the stride that the SDK reads."""
    return interpolate(logits[None], scale_factor=PATCH / STRIDE, mode="bilinear")[0].sigmoid()


def adaptive_max(x: Tensor, axis: int, cells: int, span: int) -> Tensor:
    """Adaptive max pooling along an axis, which ONNX lacks. No cell covers more than `span` entries."""
    steps = torch.arange(cells, device=x.device) * x.shape[axis]
    first, last = steps // cells, (steps + x.shape[axis] - 1) // cells
    pooled = x.index_select(axis, first)
    for offset in range(1, span):
        pooled = pooled.maximum(x.index_select(axis, (first + offset).minimum(last)))
    return pooled
