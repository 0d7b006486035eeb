"""What an exporter hands to `write_bundle`: PyTorch modules, with what is needed to trace and check them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import torch

from virreq_sdk.arrays import Array
from virreq_sdk.bundle import Bundle, FamilyEntry, ShapeRange, TextEncoderEntry
from virreq_sdk.knowledge import Knowledge

Sample = dict[str, Array]  # a graph's inputs by name
Derive = Callable[[onnx.ModelProto, Sequence[Sample]], onnx.ModelProto]  # may change the model that it is given


@dataclass(frozen=True)
class GraphSource:
    name: str
    module: torch.nn.Module  # takes the inputs in order, and returns a tuple of the outputs
    inputs: Mapping[str, ShapeRange]  # an axis is dynamic if its bounds differ
    outputs: Sequence[str]
    samples: Sequence[Sample]  # real inputs of several shapes, for the parity gate; the first is traced
    variants: Mapping[str, Derive] = field(default_factory=dict)  # by precision
    calibration: Sequence[Sample] = ()  # what the variants may adapt to; other than `samples`, or the gate is too kind
    reference: Callable[..., Sequence[torch.Tensor]] | None = None  # the original, if `module` is a rewrite of it


@dataclass(frozen=True)
class TextSource:
    name: str  # encoders of one name are interchangeable, and a bundle holds one copy
    entry: TextEncoderEntry
    graph: GraphSource
    tokenizer: str  # as JSON
    token_vectors: Array | None = None


@dataclass(frozen=True)
class FamilySource:
    entry: FamilyEntry
    graphs: Sequence[GraphSource]
    text: TextSource | None = None
    vocabularies: Sequence[Knowledge] = ()  # embedded beside the presets
    prompts: Sequence[str] = ()  # further texts that the family needs embedded


@dataclass(frozen=True)
class ExportedFamily:
    """A family of an existing bundle, whose files are copied. Its graphs' names start with its own and a dot."""

    bundle: Bundle
    entry: FamilyEntry  # the bundle's `manifest.type1`, `type2` or `refiner`


def fixed(*shape: int) -> ShapeRange:
    return ShapeRange(min=shape, usual=shape, max=shape)
