"""The image side of the default Type-I family: CLIP names each patch, and DINOv2 says which patches belong together."""

from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from virreq_export.clip import ClipBlock
from virreq_export.layers import IMAGENET_STATS, Normalise, attend, gelu, linear
from virreq_sdk.models.clip_dino import CLIP_PATCH, DINO_PATCH

CLIP_STATS = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
SHARP, SMOOTH = 11, 5  # how strongly a cell prefers the cells most like it


def stretch(grid: Tensor, rows: int, columns: int, mode: str) -> Tensor:
    """Resize (h, w, channels) to (rows * columns, channels), as two products: far faster than ONNX's Resize."""

    def matrix(old: int, new: int) -> Tensor:
        identity = (torch.arange(old)[:, None] == torch.arange(old)).float()[None, None]
        return nn.functional.interpolate(identity, (new, old), mode=mode)[0, 0]

    taller = (matrix(grid.shape[0], rows) @ grid.flatten(1)).reshape(rows, grid.shape[1], grid.shape[2])
    return (matrix(grid.shape[1], columns) @ taller).flatten(0, 1)


class Patches(nn.Module):
    """Pixels of any size to a ViT's tokens: the class token, then the patches row by row."""

    first: Tensor
    grid: Tensor

    def __init__(self, normalise: Normalise, convolution: nn.Conv2d, class_token: Tensor, positions: Tensor) -> None:
        super().__init__()
        self.normalise, self.side = normalise, convolution.stride[0]
        self.project = linear(convolution.weight.flatten(1), convolution.bias)
        side = round((len(positions) - 1) ** 0.5)
        self.register_buffer("first", (class_token.flatten() + positions[0]).detach()[None])
        self.register_buffer("grid", positions[1:].detach().reshape(side, side, -1).clone())

    def forward(self, pixels: Tensor) -> Tensor:
        rows, columns = pixels.shape[0] // self.side, pixels.shape[1] // self.side
        patches = self.normalise(pixels).reshape(3, rows, self.side, columns, self.side).permute(1, 3, 0, 2, 4)
        tokens = self.project(patches.flatten(2).flatten(0, 1)) + stretch(self.grid, rows, columns, "bicubic")
        return torch.cat([self.first, tokens])[None]


class ClipImage(nn.Module):
    """(16 rows, 16 columns, 3) pixels to each patch's embedding (rows, columns, 512), and the whole image's (512).

    A patch's embedding is its value in the last block, unmixed with the others (MaskCLIP, Zhou and colleagues, 2022).
    """

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.patches = Patches(
            Normalise(*CLIP_STATS), visual.conv1, visual.class_embedding, visual.positional_embedding
        )
        self.blocks = nn.ModuleList(map(ClipBlock, visual.transformer.resblocks))
        self.first_norm, self.last_norm, self.project = visual.ln_pre, visual.ln_post, linear(visual.proj.T)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        layers: Any = self.blocks
        *blocks, last = layers
        x = self.first_norm(self.patches(pixels))
        for block in blocks:
            x = block(x)
        block, qkv = last.block, last.qkv
        normed = block.ln_1(x)
        values = qkv[2](normed)
        whole = x[:, :1] + block.attn.out_proj(
            attend(qkv[0](normed[:, :1]), qkv[1](normed), values, block.attn.num_heads)
        )
        whole = whole + block.mlp(block.ln_2(whole))
        tokens = torch.cat([whole, block.attn.out_proj(values[:, 1:])], 1)
        embeddings = nn.functional.normalize(self.project(self.last_norm(tokens))[0], dim=1)
        return embeddings[1:].reshape(pixels.shape[0] // CLIP_PATCH, pixels.shape[1] // CLIP_PATCH, -1), embeddings[0]


class DinoImage(nn.Module):
    """(14 rows, 14 columns, 3) pixels to unit features (rows * columns, 384)."""

    def __init__(self, dino: Any) -> None:
        super().__init__()
        start = dino.embeddings
        projection = start.patch_embeddings.projection
        self.patches = Patches(Normalise(*IMAGENET_STATS), projection, start.cls_token, start.position_embeddings[0])
        self.layers, self.norm, self.heads = dino.encoder.layer, dino.layernorm, dino.config.num_attention_heads

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patches(pixels)
        for layer in self.layers:
            own, normed = layer.attention, layer.norm1(x)
            mixed = attend(own.q_proj(normed), own.k_proj(normed), own.v_proj(normed), self.heads)
            x = x + layer.layer_scale1(own.o_proj(mixed))
            x = x + layer.layer_scale2(layer.mlp.fc2(gelu(layer.mlp.fc1(layer.norm2(x)))))
        return nn.functional.normalize(self.norm(x[0, 1:]), dim=1)


def mix(patches: Tensor, dino: Tensor) -> list[Tensor]:
    """Average CLIP's patches over the cells that look alike to DINOv2 (after ProxyCLIP, Lan and colleagues, 2024)."""
    affinity = dino @ dino.T
    return [nn.functional.normalize((focus * affinity).softmax(1) @ patches, dim=1) for focus in (SHARP, SMOOTH)]


class ClipDinoImage(nn.Module):
    """One picture at two sizes to the fields of `virreq_sdk.models.features.Features`."""

    def __init__(self, visual: Any, dino: Any) -> None:
        super().__init__()
        self.clip, self.dino = ClipImage(visual), DinoImage(dino)

    def forward(self, clip_pixels: Tensor, dino_pixels: Tensor) -> tuple[Tensor, ...]:
        (patches, whole), dino = self.clip(clip_pixels), self.dino(dino_pixels)
        patches = stretch(patches, dino_pixels.shape[0] // DINO_PATCH, dino_pixels.shape[1] // DINO_PATCH, "bilinear")
        return *mix(patches, dino), dino, whole
