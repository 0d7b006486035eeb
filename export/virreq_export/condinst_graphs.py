"""CondInst as two graphs: the image's head outputs, and the labels' queries."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from virreq_export.gpu_variant import fp16
from virreq_export.int8_convolutions import int8_network
from virreq_export.network_graphs import as_batch, image_graph, query_graph
from virreq_export.photos import parity_photos
from virreq_export.sources import Derive, GraphSource
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.models import condinst as family
from virreq_sdk.probe_loop import Queries
from virreq_training.condinst import CondInst, HeadOutputs

ENCODER = "network.encoder."


class ImageGraph(nn.Module):
    def __init__(self, network: CondInst) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.squeeze(0) for output in self.network(as_batch(pixels)))


def settings(network: CondInst, knowledge: Knowledge) -> family.Settings:
    concepts = [concept for _, level in knowledge.levels() for concept in level]
    things = [concept for concept in concepts if concept.countable] or concepts
    return family.Settings(sizing=network.config.sizing, things=list({c.label.wordings[0]: None for c in things}))


def graphs(network: CondInst, calibration: Sequence[Photo], int8: bool = True) -> list[GraphSource]:
    config = network.eval().config
    # The channels of the last layers differ too much in scale to share one 8-bit grid.
    last = ("box", "centreness", "controller", f"mask_branch.tower.{config.mask_layers}")
    in_float = tuple(f"network.{name}." for name in last)
    variants: dict[str, Derive] = {"fp16": fp16}
    if int8:
        variants["int8"] = partial(
            int8_network,
            head=lambda name: not name.startswith((ENCODER, *in_float)),
            encoder=lambda name: name.startswith(ENCODER),
        )
    image = image_graph(
        family.IMAGE_GRAPH,
        ImageGraph(network),
        HeadOutputs._fields,
        samples=[family.network_input(photo, config.sizing)[0] for photo in parity_photos()],
        calibration=[family.network_input(photo, config.sizing)[0] for photo in calibration],
        sizing=config.sizing,
        variants=variants,
    )
    return [image, query_graph(family.QUERY_GRAPH, network, Queries._fields, family.MAX_QUERIES)]
