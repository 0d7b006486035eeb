"""Small generated bundles, as fixtures. Their networks are untrained, but do return regions and instances."""

import warnings

import pytest

from virreq_sdk import Recognizer
from virreq_sdk.bundle import Bundle

PAIRINGS = ["default+default", "segformer+condinst", "segformer+sam2", "default+condinst"]


def load_untrained(folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*UNTRAINED")
        return Recognizer.load(folder, **{"device": "cpu", **options})


@pytest.fixture(scope="session")
def tiny_checkpoints():
    """SegFormer and CondInst, with narrow heads. Torch is imported here, so that other tests start without it."""
    from virreq_export.untrained import untrained
    from virreq_sdk.models.segformer import Windows
    from virreq_sdk.sizing import Sizing
    from virreq_training.condinst import CondInstConfig
    from virreq_training.segformer import SegFormerConfig

    sizing = Sizing(short_side=256, long_side=384)
    return (
        untrained(SegFormerConfig(decoder_width=32, channels=64, sizing=sizing, windows=Windows(side=256, step=192))),
        untrained(
            CondInstConfig(encoder="resnet18", width=32, tower_layers=2, mask_width=16, mask_layers=1, sizing=sizing)
        ),
    )


@pytest.fixture(scope="session")
def tiny_bundle(tiny_checkpoints, tmp_path_factory):
    """The folder of both, exported once a run. Copy it before changing it."""
    from virreq_export.checkpoints import checkpoint_source
    from virreq_export.writer import write_bundle

    folder = tmp_path_factory.mktemp("tiny-bundle")
    write_bundle(folder, lambda: checkpoint_source(tiny_checkpoints[0]), lambda: checkpoint_source(tiny_checkpoints[1]))
    return folder


@pytest.fixture(scope="session")
def tiny_recognizer(tiny_bundle):
    return load_untrained(tiny_bundle)


@pytest.fixture(scope="session")
def mixed_bundle(tiny_bundle, recognizer, tmp_path_factory):
    """A function from "segformer+sam2" or "default+condinst" to that bundle's folder."""
    from virreq_export.sources import ExportedFamily
    from virreq_export.writer import write_bundle

    folders = {}

    def folder_of(pairing):
        if pairing not in folders:
            tiny, default = Bundle(tiny_bundle), recognizer.bundle
            first, second = {"segformer+sam2": (tiny, default), "default+condinst": (default, tiny)}[pairing]
            folders[pairing] = tmp_path_factory.mktemp("mixed-bundle")
            write_bundle(
                folders[pairing],
                lambda: ExportedFamily(first, first.manifest.type1),
                lambda: ExportedFamily(second, second.manifest.type2),
            )
        return folders[pairing]

    return folder_of


@pytest.fixture(scope="session", params=PAIRINGS)
def any_recognizer(request):
    """Each pairing of a Type-I and a Type-II family in turn."""
    if request.param == "default+default":
        return request.getfixturevalue("recognizer")
    if request.param == "segformer+condinst":
        return request.getfixturevalue("tiny_recognizer")
    return load_untrained(request.getfixturevalue("mixed_bundle")(request.param))
