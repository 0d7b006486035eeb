"""A checkpoint as a family for `write_bundle`."""

from collections.abc import Sequence

from pydantic import BaseModel

from virreq_export import condinst_graphs, segformer_graphs
from virreq_export.clip import text_source
from virreq_export.photos import calibration_photos
from virreq_export.sources import FamilySource
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.images import Photo
from virreq_training.checkpoint import Checkpoint
from virreq_training.segformer import SegFormer
from virreq_training.text import CLIP_ARCHITECTURE, TEMPLATES


def checkpoint_source(checkpoint: Checkpoint, calibration: Sequence[Photo] = (), int8: bool = True) -> FamilySource:
    """`calibration` should be a few photographs like those that the bundle will see: they widen int8's ranges."""
    network, photos = checkpoint.network, [*calibration_photos(), *calibration]
    settings: BaseModel
    if isinstance(network, SegFormer):
        settings, graphs = segformer_graphs.settings(network), segformer_graphs.graphs(network, photos, int8)
    else:
        settings = condinst_graphs.settings(network, checkpoint.knowledge)
        graphs = condinst_graphs.graphs(network, photos, int8)
    # The text graph has no variants: a network has learnt these very embeddings, and they are computed only once.
    text = text_source(CLIP_ARCHITECTURE, TEMPLATES)
    entry = FamilyEntry(
        family=network.config.family,
        settings=settings.model_dump(mode="json"),
        capabilities=["regions"] if isinstance(network, SegFormer) else ["instances", "refine", "probe loop"],
        text_encoder=text.name,
        weights=list(checkpoint.weights),
        trained=checkpoint.trained,
    )
    return FamilySource(entry, graphs, text, vocabularies=[checkpoint.knowledge])
