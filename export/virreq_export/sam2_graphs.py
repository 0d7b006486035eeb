"""SAM 2.1, rewritten for speed. The results are those of transformers' Sam2Model, which the parity gate checks.

Tokens are kept in Z-order, where every aligned square of 2, 4 or 8 cells a side is a contiguous run. Pooling,
upsampling and most windows are then plain reshapes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from virreq_export.layers import IMAGENET_STATS, Normalise, attend, gelu, linear, split_qkv
from virreq_sdk.models.sam2 import GRID

LOCAL_BLOCKS = 4  # the first blocks, whose windows are aligned squares
PIECES = 8  # they run on one piece of the image after another, so that a piece stays in the CPU's cache


def z_order(side: int) -> Tensor:
    """(side, side): each cell's place in Z-order."""
    steps = torch.arange(side)
    spread = torch.stack([(steps >> bit & 1) << 2 * bit for bit in range(side.bit_length())]).sum(0)
    return 2 * spread[:, None] + spread


def to_tokens(maps: Tensor) -> Tensor:
    """(1, channels, side, side) to (side * side, channels) in Z-order."""
    return maps[0].flatten(1).T[z_order(maps.shape[2]).flatten().argsort()]


def to_maps(tokens: Tensor) -> Tensor:
    return tokens[z_order(round(len(tokens) ** 0.5))].permute(2, 0, 1)[None]


def _pool(tokens: Tensor) -> Tensor:
    """By halves, since ONNX Runtime is slow to reduce over a short middle axis."""
    pairs = torch.maximum(*tokens.reshape(-1, 4 * tokens.shape[-1]).chunk(2, 1))
    return torch.maximum(*pairs.chunk(2, 1))


class HieraBlock(nn.Module):
    gather: Tensor | None
    scatter: Tensor | None

    def __init__(self, block: Any, side: int) -> None:
        super().__init__()
        self.block = block
        self.qkv = split_qkv(block.attn.qkv.weight, block.attn.qkv.bias)
        window = block.window_size or side
        self.cells = window**2
        gather = scatter = None
        if side % window:  # windows overhang the image, and are filled up with an extra token of zeros
            padded = nn.functional.pad(z_order(side), (0, -side % window) * 2, value=side * side)
            gather = padded.unfold(0, window, window).unfold(1, window, window).reshape(-1, self.cells).sort().values
            step = 4 if block.query_stride else 1
            scatter = gather.flatten()[::step].argsort()[: side * side // step]
        self.register_buffer("gather", gather)
        self.register_buffer("scatter", scatter)

    def forward(self, x: Tensor) -> Tensor:
        block, normed = self.block, self.block.layer_norm1(x)
        if block.query_stride:
            x = _pool(block.proj(normed))
        if self.gather is None:
            windows = normed.reshape(-1, self.cells, normed.shape[1])
        else:
            windows = nn.functional.embedding(self.gather, torch.cat([normed, normed.new_zeros(1, normed.shape[1])]))
        query, key, value = (layer(windows) for layer in self.qkv)
        if block.query_stride:
            query = _pool(query).reshape(-1, self.cells // 4, query.shape[2])
        mixed = attend(query, key, value, block.attn.num_attention_heads).flatten(0, 1)
        x = x + block.attn.proj(mixed if self.scatter is None else nn.functional.embedding(self.scatter, mixed))
        return x + block.mlp.proj_out(gelu(block.mlp.proj_in(block.layer_norm2(x))))  # type: ignore[no-any-return]


def _pointwise(*convolutions: Any, shift: Tensor | float = 0) -> nn.Linear:
    """One linear layer for a chain of 1x1 convolutions and a constant added after them."""
    weight, bias = convolutions[0].weight.flatten(1), convolutions[0].bias
    for layer in convolutions[1:]:
        weight, bias = layer.weight.flatten(1) @ weight, layer.weight.flatten(1) @ bias + layer.bias
    return linear(weight, bias + shift)


class Encoder(nn.Module):
    """(1024, 1024, 3) pixels to tokens at strides 4, 8 and 16."""

    order: Tensor
    positions: Tensor

    def __init__(self, sam: Any) -> None:
        super().__init__()
        hiera, neck, decoder = sam.vision_encoder.backbone, sam.vision_encoder.neck.convs, sam.mask_decoder
        self.normalise, self.patches = Normalise(*IMAGENET_STATS), hiera.patch_embed.projection
        self.register_buffer("order", z_order(GRID).flatten().argsort())
        self.register_buffer("positions", to_tokens(hiera._get_pos_embed((GRID, GRID)).permute(0, 3, 1, 2)).detach())
        self.blocks, self.stage_ends, side = nn.ModuleList(), hiera.stage_ends, GRID
        for block in hiera.blocks:
            self.blocks.append(HieraBlock(block, side))
            side //= 2 if block.query_stride else 1
        self.heads = nn.ModuleList(
            [
                _pointwise(neck[3], decoder.conv_s0),
                _pointwise(neck[2], decoder.conv_s1),
                _pointwise(neck[1], shift=sam.no_memory_embedding.flatten()),
                _pointwise(neck[0]),
            ]
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = nn.functional.embedding(self.order, self.patches(self.normalise(pixels))[0].flatten(1).T) + self.positions
        pieces = [self._run(piece, range(LOCAL_BLOCKS)) for piece in x.chunk(PIECES)]
        fine, medium, x = map(torch.cat, zip(*pieces, strict=True))
        coarse, top, _ = self._run(x, range(LOCAL_BLOCKS, len(self.blocks)))
        return fine, medium, (coarse.unflatten(0, (-1, 4)) + top[:, None]).flatten(0, 1)

    def _run(self, x: Tensor, blocks: range) -> list[Tensor]:
        """The features of each stage that ends in these blocks, then the tokens after them."""
        features = []
        for index in blocks:
            x = self.blocks[index](x)
            if index in self.stage_ends:
                features.append(self.heads[self.stage_ends.index(index)](x))
        return [*features, x]


class _CrossAttention(nn.Module):
    """Attention between a few prompt tokens and the image's many.

    The projections of the image's side are moved over to the tokens' side, which halves the arithmetic.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention, self.heads = attention, attention.num_attention_heads
        for name, weight in {
            "query": attention.q_proj.weight,
            "key": attention.k_proj.weight,
            "value": attention.v_proj.weight,
            "out": attention.o_proj.weight.T,
        }.items():
            self.register_buffer(name, weight.detach().unflatten(0, (self.heads, -1)).clone())

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(tokens.shape[0], self.heads, -1).transpose(0, 1)

    def read(self, tokens: Tensor, keys: Tensor, image: Tensor) -> Tensor:
        """The tokens attend to the image. The keys' bias is the same for all cells, so softmax cancels it."""
        attention = self.attention
        queries = self._split(attention.q_proj(tokens) * attention.scaling) @ self.key
        mixed = ((queries.flatten(0, 1) @ keys.T).softmax(1) @ image).unflatten(0, (self.heads, -1))
        values = (mixed @ self.value.transpose(1, 2)).transpose(0, 1).flatten(1) + attention.v_proj.bias
        return attention.o_proj(values)  # type: ignore[no-any-return]

    def write(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The image attends to the tokens."""
        attention = self.attention
        keys = self._split(attention.k_proj(keys) * attention.scaling)
        logits = ((keys @ self.query).flatten(0, 1) @ queries.T).unflatten(0, (self.heads, -1))
        # A sum, since TensorRT fails to build a product with one column here.
        bias = (keys * attention.q_proj.bias.view(self.heads, 1, -1)).sum(2, keepdim=True)
        weights = (logits + bias).softmax(1)
        values = self._split(attention.v_proj(values)) @ self.out + attention.o_proj.bias / self.heads
        return torch.matmul(weights.flatten(0, 1).T, values.flatten(0, 1))


class Decoder(nn.Module):
    """One prompt to SAM's four masks, as (4, 256, 256) logits, with the IoU that it predicts for each.

    `points` is (n, 2), x and y from 0 to 1. `kinds` is 0 for a point off the object, 1 for one on it, 2 and 3 for a
    box's corners, and 4 for the padding point that ends every prompt.
    """

    positions: Tensor
    order: Tensor
    outputs: Tensor
    kinds: Tensor
    frequencies: Tensor
    no_mask: Tensor

    def __init__(self, sam: Any) -> None:
        super().__init__()
        prompts, decoder = sam.prompt_encoder, sam.mask_decoder
        self.decoder, layers = decoder, decoder.transformer.layers
        for name, tensor in {
            "positions": to_tokens(sam.get_image_wide_positional_embeddings()),
            "order": z_order(GRID),
            "no_mask": prompts.no_mask_embed.weight,
            "outputs": torch.cat(
                [decoder.obj_score_token.weight, decoder.iou_token.weight, decoder.mask_tokens.weight]
            ),
            "kinds": torch.cat([prompts.point_embed.weight, prompts.not_a_point_embed.weight]),
            "frequencies": 2 * torch.pi * prompts.shared_embedding.positional_embedding,
        }.items():
            self.register_buffer(name, tensor.detach().contiguous())
        readers = [
            *(layer.cross_attn_token_to_image for layer in layers),
            decoder.transformer.final_attn_token_to_image,
        ]
        self.readers = nn.ModuleList(map(_CrossAttention, readers))
        self.writers = nn.ModuleList(_CrossAttention(layer.cross_attn_image_to_token) for layer in layers)
        # In Z-order, a 2x2 transposed convolution is a linear layer with four times the outputs.
        self.upscale = nn.ModuleList(
            linear(layer.weight.permute(2, 3, 1, 0).flatten(0, 2), layer.bias.repeat(4))
            for layer in (decoder.upscale_conv1, decoder.upscale_conv2)
        )

    def forward(
        self, fine: Tensor, medium: Tensor, image: Tensor, points: Tensor, kinds: Tensor
    ) -> tuple[Tensor, Tensor]:
        decoder: Any = self.decoder
        readers: Any = self.readers
        writers: Any = self.writers
        image = image + self.no_mask
        angles = (2 * points - 1) @ self.frequencies
        places = torch.cat([angles.sin(), angles.cos()], 1) * (kinds < 4)[:, None]
        tokens = prompt = torch.cat([self.outputs, places + nn.functional.embedding(kinds, self.kinds)])
        for index, layer in enumerate(decoder.transformer.layers):
            own, placed = layer.self_attn, tokens + prompt if index else tokens
            mixed = attend(
                own.q_proj(placed[None]), own.k_proj(placed[None]), own.v_proj(tokens[None]), own.num_attention_heads
            )
            mixed = own.o_proj(mixed[0])
            tokens = layer.layer_norm1(tokens + mixed if index else mixed)
            keys = image + self.positions
            tokens = layer.layer_norm2(tokens + readers[index].read(tokens + prompt, keys, image))
            tokens = layer.layer_norm3(tokens + layer.mlp(tokens))
            image = layer.layer_norm4(image + writers[index].write(keys, tokens + prompt, tokens))
        tokens = tokens + readers[-1].read(tokens + prompt, image + self.positions, image)
        tokens = decoder.transformer.layer_norm_final_attn(tokens)

        norm = decoder.upscale_layer_norm
        cells = self.upscale[0](image).view_as(medium) + medium
        cells = gelu(nn.functional.layer_norm(cells, norm.normalized_shape, norm.weight, norm.bias, norm.eps))
        cells = gelu(self.upscale[1](cells).view_as(fine) + fine)
        filters = torch.cat([mlp(tokens[2 + i : 3 + i]) for i, mlp in enumerate(decoder.output_hypernetworks_mlps)])
        masks = nn.functional.embedding(self.order, cells @ filters.T).permute(2, 0, 1)
        return masks, decoder.iou_prediction_head(tokens[1:2])[0]
