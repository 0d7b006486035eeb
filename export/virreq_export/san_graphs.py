"""SAN as one graph, from an image to its proposals."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from virreq_export.clip import text_source
from virreq_export.cpu_variant import int8_transformer
from virreq_export.gpu_variant import fp16
from virreq_export.layers import attend, gelu, stretch
from virreq_export.network_graphs import as_batch, image_graph
from virreq_export.photos import parity_photos
from virreq_export.sources import GraphSource, TextSource
from virreq_sdk.images import Photo
from virreq_sdk.models import san as family
from virreq_sdk.models.cells import stretched
from virreq_training.san import San, soft_masks
from virreq_training.vit import Attention, Positions


class ImageGraph(nn.Module):
    def __init__(self, network: San) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        masks, embeddings, nothing = (torch.squeeze(each, 0) for each in self.network(as_batch(pixels)))
        return soft_masks(masks), embeddings, nothing


class _Attention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return attend(query, key, value, heads)


class _Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return gelu(x)


class _Positions(nn.Module):
    def forward(self, grid: Tensor, rows: int, columns: int) -> Tensor:
        return stretch(grid, rows, columns, "bicubic")


FORMS: dict[type[nn.Module], type[nn.Module]] = {Attention: _Attention, nn.GELU: _Gelu, Positions: _Positions}


def _in_graph_forms(network: San) -> San:
    """A copy that shares the weights, in the forms that ONNX Runtime runs fastest and the CPU variant fuses."""
    twin = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    for parent in list(twin.modules()):
        for name, child in parent.named_children():
            if type(child) in FORMS:
                setattr(parent, name, FORMS[type(child)]())
    return twin


def graphs(network: San, calibration: Sequence[Photo], int8: bool = True) -> list[GraphSource]:
    sizing = network.eval().config.sizing
    samples, tuning = (
        [photo.resized(stretched(sizing, photo.box.size)) for photo in photos]
        for photos in (parity_photos(), calibration)
    )
    image = image_graph(
        family.GRAPH,
        ImageGraph(_in_graph_forms(network)),
        ["masks", "embeddings", "nothing"],
        reference=ImageGraph(network),
        samples=samples,
        calibration=tuning,
        sizing=sizing,
        variants={"fp16": fp16, "int8": int8_transformer} if int8 else {"fp16": fp16},
    )
    return [image]


def text(network: San) -> TextSource:
    """Other families use the same CLIP with other templates. They can share its graph, but not their embeddings."""
    source = text_source(*network.config.text)
    digest = hashlib.sha256(repr(source.entry.templates).encode()).hexdigest()[:8]
    return replace(source, name=f"{source.name}-{digest}")
