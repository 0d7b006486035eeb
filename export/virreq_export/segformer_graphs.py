"""SegFormer as three graphs: the image's features, the labels' queries, and their products."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from virreq_export.cpu_variant import int8_transformer
from virreq_export.gpu_variant import fp16
from virreq_export.int8_convolutions import int8_convolutions, int8_network
from virreq_export.layers import attend, gelu
from virreq_export.network_graphs import as_batch, image_graph, query_graph, unit_vectors
from virreq_export.photos import parity_photos
from virreq_export.sources import GraphSource, Sample
from virreq_sdk.bundle import ShapeRange
from virreq_sdk.images import Photo
from virreq_sdk.models import segformer as family
from virreq_training.segformer import SegFormer

MIN_LENGTH = 1e-6  # of a feature; one that is all zeros scores 0


class ImageGraph(nn.Module):
    """Features are not scaled to unit length, which would be another pass over the largest tensor."""

    def __init__(self, network: SegFormer) -> None:
        super().__init__()
        self.encoder, self.decoder, self.adapter = network.encoder, network.decoder, network.adapter

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        encoder, x = self.encoder, as_batch(pixels)
        if encoder.is_mit:
            x = (x - encoder.mean) / encoder.deviation
            stages = [x := _stage(stage, x) for stage in encoder.body.stages]
        else:
            stages = encoder(x)
        return _outputs(self.decoder(stages), self.adapter)


class ScoreGraph(nn.Module):
    def forward(self, features: Tensor, lengths: Tensor, queries: Tensor) -> tuple[Tensor]:
        return ((features @ queries.T).T / lengths,)


def _outputs(maps: Tensor, adapter: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    features = maps.permute(0, 2, 3, 1).flatten(0, 2)
    features = adapter(features) if adapter else features
    return features, torch.linalg.vector_norm(features, dim=1).clamp(min=MIN_LENGTH)


def _stage(stage: Any, maps: Tensor) -> Tensor:
    """A stage of transformers' MiT, in the forms of attention and GELU that the CPU variant fuses."""
    maps = stage.patch_embeddings.proj(maps)
    shape = maps.shape[2:]

    def to_tokens(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1, 2)

    def to_maps(tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 1, shape).permute(0, 3, 1, 2)

    x = stage.patch_embeddings.layer_norm(to_tokens(maps))
    for block in stage.blocks:
        attention, mlp = block.attention, block.mlp
        context = normed = block.layernorm_before(x)
        if attention.sequence_reduction_ratio > 1:
            reduction = attention.sequence_reduction
            context = reduction.layer_norm(to_tokens(reduction.sequence_reduction(to_maps(normed))))
        query, key, value = attention.q_proj(normed), attention.k_proj(context), attention.v_proj(context)
        x = x + attention.o_proj(attend(query, key, value, attention.num_attention_heads))
        x = x + mlp.fc2(gelu(to_tokens(mlp.dwconv.dwconv(to_maps(mlp.fc1(block.layernorm_after(x)))))))
    return to_maps(stage.layer_norm(x))


def _is_head(weight: str) -> bool:
    """The decoder's 1x1 convolutions stay in float, where ONNX Runtime upsamples their results fastest."""
    return weight.startswith("decoder.output.")


def settings(network: SegFormer) -> family.Settings:
    return family.Settings(stride=network.config.stride, sizing=network.config.sizing, windows=network.config.windows)


def graphs(network: SegFormer, calibration: Sequence[Photo], int8: bool = True) -> list[GraphSource]:
    config, is_mit = network.eval().config, network.encoder.is_mit

    def quantise(model: onnx.ModelProto, samples: Sequence[Sample]) -> onnx.ModelProto:
        if is_mit:
            return int8_convolutions(int8_transformer(model, samples), samples, _is_head)
        return int8_network(model, samples, _is_head, lambda name: name.startswith("encoder."))

    samples, tuning = (
        [next(iter(settings(network).inputs(photo).values())) for photo in photos]
        for photos in (parity_photos(), calibration)
    )
    image = image_graph(
        family.IMAGE_GRAPH,
        ImageGraph(network),
        ["features", "lengths"],
        reference=lambda pixels: _outputs(network.features(as_batch(pixels))),
        samples=samples,
        calibration=tuning,
        sizing=config.sizing,
        max_side=config.windows.side if config.windows else None,
        variants={"fp16": fp16, "int8": quantise} if int8 else {"fp16": fp16},
    )

    pixels, channels = image.inputs["pixels"], config.channels
    cells = [height * width // config.stride**2 for height, width, _ in (pixels.min, pixels.usual, pixels.max)]
    with torch.no_grad():
        features, lengths = (each.numpy() for each in image.module(torch.tensor(image.samples[0]["pixels"])))
    scores = GraphSource(
        name=family.SCORE_GRAPH,
        module=ScoreGraph(),
        inputs={
            "features": ShapeRange(min=(cells[0], channels), usual=(cells[1], channels), max=(cells[2], channels)),
            "lengths": ShapeRange(min=(cells[0],), usual=(cells[1],), max=(cells[2],)),
            "queries": ShapeRange(min=(1, channels), usual=(20, channels), max=(family.MAX_QUERIES, channels)),
        },
        outputs=["logits"],
        samples=[
            {"features": features[:end], "lengths": lengths[:end], "queries": unit_vectors(count, channels)}
            for end, count in ((None, 3), (cells[0], 1))
        ],
    )
    queries = query_graph(family.QUERY_GRAPH, network, ["queries"], family.MAX_QUERIES)
    return [image, queries, scores]
