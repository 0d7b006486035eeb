"""A checkpoint as a family for `write_bundle`."""

from collections.abc import Sequence

from pydantic import BaseModel

from virreq_export import bpr_graphs, condinst_graphs, san_graphs, segformer_graphs
from virreq_export.clip import text_source
from virreq_export.photos import calibration_photos
from virreq_export.sources import FamilySource, TextSource
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.images import Photo
from virreq_sdk.models import san
from virreq_training.checkpoint import Checkpoint
from virreq_training.condinst import CondInst
from virreq_training.san import San
from virreq_training.segformer import SegFormer
from virreq_training.text import BARE_NAMES

CAPABILITIES = {
    "segformer": ["regions"],
    "condinst": ["instances", "refine", "probe loop"],
    "san": ["regions", "open vocabulary"],
    "bpr": ["outlines"],
}


def checkpoint_source(checkpoint: Checkpoint, calibration: Sequence[Photo] = (), int8: bool = True) -> FamilySource:
    """`calibration` should be a few photographs like those that the bundle will see: they widen int8's ranges."""
    network, photos = checkpoint.network, [*calibration_photos(), *calibration]
    settings: BaseModel
    text: TextSource | None = None
    # A text graph has no variants: a network has learnt these very embeddings, and they are computed only once.
    if isinstance(network, SegFormer):
        settings, graphs = segformer_graphs.settings(network), segformer_graphs.graphs(network, photos, int8)
        text = text_source(*BARE_NAMES)
    elif isinstance(network, CondInst):
        settings = condinst_graphs.settings(network, checkpoint.knowledge)
        graphs, text = condinst_graphs.graphs(network, photos, int8), text_source(*BARE_NAMES)
    elif isinstance(network, San):
        settings = san.Settings.of(network.config.sizing, checkpoint.knowledge)
        graphs, text = san_graphs.graphs(network, photos, int8), san_graphs.text(network)
    else:
        settings, graphs = bpr_graphs.settings(network), bpr_graphs.graphs(network, photos, int8)
    entry = FamilyEntry(
        family=network.config.family,
        settings=settings.model_dump(mode="json"),
        capabilities=CAPABILITIES[network.config.family],
        text_encoder=text.name if text else None,
        weights=list(checkpoint.weights),
        trained=checkpoint.trained,
    )
    return FamilySource(entry, graphs, text, vocabularies=[checkpoint.knowledge] if text else [])
