"""The default Type-I family's image side: SigLIP 2 names each patch, and DINOv2 says which patches belong together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from virreq_export.layers import IMAGENET_STATS, Normalise, attend, gelu, linear, stretch
from virreq_export.siglip import perceptron, transform
from virreq_sdk.models.clip_dino import CLIP_PATCH, DINO_PATCH

SIGLIP_STATS = (0.5,) * 3, (0.5,) * 3
SHARP, SMOOTH = 10, 5  # how strongly a cell prefers the cells most like it


class Patches(nn.Module):
    """Pixels of any size to a ViT's (rows * columns, width) patch tokens."""

    grid: Tensor

    def __init__(self, normalise: Normalise, convolution: nn.Conv2d, positions: Tensor, mode: str) -> None:
        super().__init__()
        self.normalise, self.side, self.mode = normalise, convolution.stride[0], mode
        self.project = linear(convolution.weight.flatten(1), convolution.bias)
        side = round(len(positions) ** 0.5)
        self.register_buffer("grid", positions.detach().reshape(side, side, -1).clone())

    def forward(self, pixels: Tensor) -> Tensor:
        rows, columns = pixels.shape[0] // self.side, pixels.shape[1] // self.side
        patches = self.normalise(pixels).reshape(3, rows, self.side, columns, self.side).permute(1, 3, 0, 2, 4)
        tokens: Tensor = self.project(patches.flatten(2).flatten(0, 1))
        return tokens + stretch(self.grid, rows, columns, self.mode)


class SiglipImage(nn.Module):
    """(16 rows, 16 columns, 3) pixels to each patch's embedding (rows, columns, 768), and the whole image's (768).

    The model pools its patches by attention. A patch's embedding is what it would give if it attended to that patch
    alone (after MaskCLIP, Zhou and colleagues, 2022). Fitted constants improve on that. `gains` weighs each pooling
    head's values. And since many patches hold notes on the whole image in place of their own content, `trust` gives
    each embedding a length, which is its say in `mix`.
    """

    probes: Tensor
    gains: Tensor
    trust: Tensor

    def __init__(self, vision: Any, gains: Sequence[float], trust: Sequence[float]) -> None:
        super().__init__()
        start, pool = vision.embeddings, vision.head.attention
        positions = start.position_embedding.weight
        self.patches = Patches(Normalise(*SIGLIP_STATS), start.patch_embedding, positions, "bicubic")
        self.layers, self.norm, self.head = vision.encoder.layers, vision.post_layernorm, vision.head
        query, key, self.value = map(linear, pool.in_proj_weight.chunk(3), pool.in_proj_bias.chunk(3))
        probes = (key.weight * query(vision.head.probe[0]).T).unflatten(0, (pool.num_heads, -1)).sum(1)
        self.register_buffer("probes", probes.detach().T * pool.head_dim**-0.5)
        self.register_buffer("gains", torch.tensor(gains)[:, None])
        self.register_buffer("trust", torch.tensor(trust))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches, whole = self.pool(self.tokens(pixels))
        return patches.reshape(pixels.shape[0] // CLIP_PATCH, pixels.shape[1] // CLIP_PATCH, -1), whole

    def tokens(self, pixels: Tensor) -> Tensor:
        return self.norm(transform(self.layers, self.patches(pixels)[None])[0])  # type: ignore[no-any-return]

    def pool(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        head: Any = self.head
        values, logits = self.value(tokens).unflatten(1, (len(self.gains), -1)), tokens @ self.probes
        whole = (logits.softmax(0)[..., None] * values).sum(0, keepdim=True)
        x = head.attention.out_proj(torch.cat([whole, values * self.gains]).flatten(1))
        embeddings = nn.functional.normalize(x + perceptron(head.mlp, head.layernorm(x)), dim=1)
        say = (tokens * self.trust).sum(1, keepdim=True).softmax(0) * tokens.shape[0]
        return embeddings[1:] * say, embeddings[0]


class DinoImage(nn.Module):
    """(14 rows, 14 columns, 3) pixels to unit features (rows * columns, 384)."""

    first: Tensor

    def __init__(self, dino: Any) -> None:
        super().__init__()
        start, positions = dino.embeddings, dino.embeddings.position_embeddings[0]
        projection = start.patch_embeddings.projection
        self.patches = Patches(Normalise(*IMAGENET_STATS), projection, positions[1:], "antialiased")
        self.register_buffer("first", torch.cat([start.cls_token[0] + positions[0], start.register_tokens[0]]).detach())
        self.layers, self.norm, self.heads = dino.encoder.layer, dino.layernorm, dino.config.num_attention_heads

    def forward(self, pixels: Tensor) -> Tensor:
        x = torch.cat([self.first, self.patches(pixels)])[None]
        for layer in self.layers:
            own, normed = layer.attention, layer.norm1(x)
            mixed = attend(own.q_proj(normed), own.k_proj(normed), own.v_proj(normed), self.heads)
            x = x + layer.layer_scale1(own.o_proj(mixed))
            x = x + layer.layer_scale2(layer.mlp.fc2(gelu(layer.mlp.fc1(layer.norm2(x)))))
        return nn.functional.normalize(self.norm(x[0, len(self.first) :]), dim=1)


def mix(patches: Tensor, dino: Tensor) -> list[Tensor]:
    """Average the patches over the cells that look alike to DINOv2 (after ProxyCLIP, Lan and colleagues, 2024)."""
    affinity = dino @ dino.T
    return [nn.functional.normalize((focus * affinity).softmax(1) @ patches, dim=1) for focus in (SHARP, SMOOTH)]


class ClipDinoImage(nn.Module):
    """One picture at two sizes to the fields of `virreq_sdk.models.features.Features`."""

    def __init__(self, clip: SiglipImage, dino: DinoImage) -> None:
        super().__init__()
        self.clip, self.dino = clip, dino

    def forward(self, clip_pixels: Tensor, dino_pixels: Tensor) -> tuple[Tensor, ...]:
        (patches, whole), dino = self.clip(clip_pixels), self.dino(dino_pixels)
        patches = stretch(patches, dino_pixels.shape[0] // DINO_PATCH, dino_pixels.shape[1] // DINO_PATCH, "bilinear")
        return *mix(patches, dino), dino, whole
