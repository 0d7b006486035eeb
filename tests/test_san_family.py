"""SAN through the SDK: one that has learnt the playground, and hand-made proposals."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from tests.bundles import load_untrained
from tests.shapes import iou
from tests.training.playground import PLAYGROUND
from virreq_export.network_graphs import as_batch
from virreq_export.photos import parity_photos
from virreq_sdk import Knowledge, Label, Recognizer
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.models import san
from virreq_sdk.models.base import Question
from virreq_sdk.partition import partition
from virreq_sdk.sizing import Sizing
from virreq_training.checkpoint import Checkpoint
from virreq_training.text import embed

NAMES = ["ball", "crate", "sky", "grass"]


@pytest.fixture(scope="module")
def learnt(san_bundle):
    return load_untrained(san_bundle)


def test_it_has_learnt_regions_and_parts_and_leaves_the_rest_to_others(learnt, unseen):
    together, alone, parts, invented = [], [], [], []
    for truth in unseen:
        scene, present = learnt.open(truth.photo), {child.label: child.mask for child in truth.children}

        def score(node, labels, label, true):
            return iou(found.mask, true) if (found := node.decompose(labels).get(label)) else 0

        together += [score(scene, NAMES, label, true) for label, true in present.items()]
        alone += [score(scene, [label], label, true) for label, true in present.items()]
        invented += [sum(n.area for n in scene.decompose([label]).values()) for label in set(NAMES) - set(present)]
        for ball in truth.find("ball", "instance"):
            parts.append(score(scene.attach(ball.mask, "ball", "instance"), ["dot"], "dot", ball.children[0].mask))
    assert np.mean(together) > 0.75 and np.mean(alone) > 0.75 and np.mean(parts) > 0.4
    assert invented and np.mean(invented) < 100


@pytest.mark.parametrize(("size", "seen"), [((128, 96), (128, 96)), ((150, 600), (64, 128)), ((5, 3), (64, 64))])
@torch.no_grad()
def test_the_bundle_agrees_with_pytorch_on_words_that_it_never_saw(san_bundle, playground_runs, size, seen):
    exact = Recognizer(CpuBackend(Bundle(san_bundle), precision="fp32")).type1
    network = Checkpoint.load(playground_runs / "san" / "checkpoint.safetensors").network
    photo, words = Photo(parity_photos()[0].resized(size)), ("okapi", "lawn", "heaven")
    proposals = network(as_batch(torch.tensor(photo.resized(seen))))
    shares = proposals.logits(embed((*words, "spot", "dot"), network.config.text))[0]
    shares = torch.cat([shares[:, :3], shares[:, 3:5].amax(1, keepdim=True), shares[:, 5:]], 1).softmax(1)[:, :3]
    masks = interpolate(proposals.masks, scale_factor=4, mode="bilinear")[0].sigmoid()
    question = Question(list(map(Label, words)), (), Mask.full(photo.box), others=False)
    found = exact.scores(exact.encode(photo, photo.box), question).maps
    np.testing.assert_allclose(np.exp(found), torch.einsum("pl,phw->lhw", shares, masks), rtol=0.01, atol=1e-5)


def test_one_text_graph_serves_two_sets_of_templates(learnt):
    encoders = learnt.bundle.manifest.text_encoders.values()
    assert sorted(each.templates for each in encoders) == [["a {}"], ["{}"]]
    assert len({each.graph for each in encoders}) == 1
    assert not np.allclose(*(family.texts.embed(["ball"]) for family in (learnt.type1, learnt.type2)), atol=0.01)
    assert learnt.embed(PLAYGROUND) == 0


def answer(labels, others, path=(), **changes):
    """The image's quarters from the left are sky, a car's body, its wheel, and nothing that was proposed."""
    axes = {name: np.eye(5, dtype=np.float32)[n] for n, name in enumerate(["sky", "car", "wheel", "cow", "noise"])}
    axes |= {"auto": 0.95 * axes["car"] + 0.31 * axes["noise"], "cloud": 0.6 * axes["sky"] + 0.8 * axes["noise"]}
    masks = np.float32([[[1, 0, 0, 0]], [[0, 1, 1, 0]], [[0, 0, 1, 0]]]).repeat(8, axis=2)
    features = san.Features(Box(0, 0, 32, 1), masks, 30 * np.eye(3, 5, dtype=np.float32), np.full(3, 5, np.float32))
    settings = san.Settings.of(Sizing(), Knowledge("car[wheel]", "sky")).model_copy(update=changes)
    question = Question(list(map(Label, labels)), path, Mask.full(features.image), others)
    request = san.Request(
        features, question, settings, lambda words: np.stack([axes.get(w, axes["cow"]) for w in words])
    )
    masks = partition(request.scores(), question.within)
    return {labels[index]: (mask.box.x0, mask.box.x1) for index, mask in masks.items()}, request


def test_trained_names_claim_others_unless_they_are_asked_for_in_other_words():
    assert answer(["cow", "cloud"], others=True)[0] == {}
    assert answer(["cloud", "car"], others=False)[0]["cloud"][0] == 0
    assert answer(["sky"], others=True, names=[])[0] == {"sky": (0, 8)}
    assert answer(["auto", "sky"], others=True)[0] == {"auto": (8, 24), "sky": (0, 8)}
    found, request = answer(["wheel"], others=True, path=("car",))
    assert found == {"wheel": (16, 24)}
    assert np.flatnonzero(request.evidence().maps > 0).tolist() == list(range(16, 24))


def test_a_wording_stands_in_only_for_the_name_that_is_nearest():
    assert answer(["sky"], others=True, alike=-1)[1].rivals.shape == (1, 3)  # "car" still competes


def test_many_labels_get_the_answer_of_one_batch(monkeypatch):
    labels = [*map(str, range(7)), "sky", *map(str, range(7, 20)), "car"]
    monkeypatch.setattr(san, "BATCH", 3)
    found, request = answer(labels, others=True)
    assert found == {"sky": (0, 8), "car": (8, 24)}
    assert len(request.scores().maps) < 6
