"""Small generated bundles, as fixtures. Most of their networks are untrained, but do return regions and instances."""

import os
import warnings
from pathlib import Path

import pytest

from tests.training.playground import BPR, PLAYGROUND, SAN, save_config, save_playground
from virreq_sdk import Recognizer
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.images import Photo

PAIRINGS = ["default+default", "segformer+condinst", "segformer+sam2", "default+condinst", "san+condinst+bpr"]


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
def bundles(tmp_path_factory):
    """Where they are exported. `.ci/lowest` names a folder that has them, so that its tests need no torch."""
    return Path(os.environ.get("VIRREQ_TEST_BUNDLES") or tmp_path_factory.mktemp("bundles"))


@pytest.fixture(scope="session")
def tiny_bundle(bundles, request):
    """The folder of both, exported once a run. Copy it before changing it."""
    if not (folder := bundles / "segformer+condinst").exists():
        from virreq_export.checkpoints import checkpoint_source
        from virreq_export.writer import write_bundle

        first, second = request.getfixturevalue("tiny_checkpoints")
        write_bundle(folder, lambda: checkpoint_source(first), lambda: checkpoint_source(second))
    return folder


@pytest.fixture(scope="session")
def tiny_recognizer(tiny_bundle):
    return load_untrained(tiny_bundle)


@pytest.fixture(scope="session")
def mixed_bundle(bundles, tiny_bundle, recognizer):
    """A function from "segformer+sam2" or "default+condinst" to that bundle's folder."""

    def folder_of(pairing):
        if not (folder := bundles / pairing).exists():
            from virreq_export.sources import ExportedFamily
            from virreq_export.writer import write_bundle

            tiny, default = Bundle(tiny_bundle), recognizer.bundle
            first, second = {"segformer+sam2": (tiny, default), "default+condinst": (default, tiny)}[pairing]
            write_bundle(
                folder,
                lambda: ExportedFamily(first, first.manifest.type1),
                lambda: ExportedFamily(second, second.manifest.type2),
            )
        return folder

    return folder_of


@pytest.fixture(scope="session")
def playground_folder(tmp_path_factory):
    return save_playground(tmp_path_factory.mktemp("playground"), range(40))


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    """More of the playground, which nothing trains on."""
    return open_dataset(save_playground(tmp_path_factory.mktemp("unseen"), range(100, 112)))


@pytest.fixture(scope="session")
def playground_runs(playground_folder, tmp_path_factory):
    """A folder with the runs `san` and `bpr`, which have learnt the playground."""
    folder = tmp_path_factory.mktemp("playground-runs")
    PLAYGROUND.save(folder / "knowledge.yaml")
    for name, settings in (("san", SAN), ("bpr", BPR)):
        config = save_config(folder / f"{name}.yaml", **settings, knowledge=str(folder / "knowledge.yaml"))
        assert run(["train", str(config), "--data", str(playground_folder), "--out", str(folder / name)]) == 0
    return folder


@pytest.fixture(scope="session")
def san_bundle(bundles, playground_folder, tiny_bundle, request):
    """That SAN and that refiner, around the untrained CondInst."""
    if (folder := bundles / "san+condinst+bpr").exists():
        return folder
    from virreq_export.checkpoints import checkpoint_source
    from virreq_export.sources import ExportedFamily
    from virreq_export.writer import write_bundle
    from virreq_training.checkpoint import Checkpoint

    def source(name):
        checkpoint = Checkpoint.load(runs / name / "checkpoint.safetensors")
        return lambda: checkpoint_source(checkpoint, [Photo.open(playground_folder / "0.png")])

    runs, tiny = request.getfixturevalue("playground_runs"), Bundle(tiny_bundle)
    write_bundle(folder, source("san"), lambda: ExportedFamily(tiny, tiny.manifest.type2), refiner=source("bpr"))
    return folder


@pytest.fixture(scope="session", params=PAIRINGS)
def any_recognizer(request):
    """Each pairing of a Type-I and a Type-II family in turn."""
    if request.param == "default+default":
        return request.getfixturevalue("recognizer")
    if request.param == "segformer+condinst":
        return request.getfixturevalue("tiny_recognizer")
    if request.param == "san+condinst+bpr":
        return load_untrained(request.getfixturevalue("san_bundle"))
    return load_untrained(request.getfixturevalue("mixed_bundle")(request.param))
