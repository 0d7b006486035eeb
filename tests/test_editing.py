"""Renaming, undo and redo, and the notebook's view of a tree."""

import base64
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.shapes import noise, rectangle, scene_of, snapshot
from virreq_sdk import InputError
from virreq_sdk.history import MAX_STEPS, History
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Request


def block(*corners):
    return Mask.of(rectangle((40, 60), *corners))


def street():
    """Two cars that overlap in one region, and a wheel on the second."""
    scene = scene_of(noise(60, 40))
    region = scene.add(block(0, 0, 40, 20), "car", "region", 0.9)
    region.requests.append(Request("instances", ("car",), True))
    region.add(block(0, 0, 22, 20), "car", "instance", 0.8)
    region.add(block(20, 0, 40, 20), "car", "instance", 0.7).add(block(30, 15, 35, 20), "wheel", "region", 0.6)
    return scene


def test_a_renamed_region_takes_its_instances_along():
    scene = street()
    region = scene.children[0]
    region.rename(" van ")
    assert (len(scene.find("van")), len(scene.find("van/wheel")), scene.find("car")) == (2, 1, [])
    assert (region.requests[0].labels, region.origin) == (("van",), "user")
    assert [(removed.label, removed.shape) for removed in scene.removed] == [("car", region.shape)]


def test_a_renamed_instance_leaves_its_region_and_keeps_its_parts():
    scene = street()
    first, second = scene.find("car")
    second.rename("truck")
    assert (second.parent, len(scene.find("truck/wheel")), scene.find("car")) == (scene, 1, [first])
    assert first.shape == first.parent.shape == block(0, 0, 22, 20)
    first.rename("bus")
    assert [child.label for child in scene.children] == ["truck", "bus"]


def test_what_cannot_be_renamed():
    scene = street()
    before = snapshot(scene)
    for node, label in [(scene, "street"), (scene.children[0], " ")]:
        with pytest.raises(InputError):
            node.rename(label)
    assert snapshot(scene) == before


@given(st.lists(st.tuples(st.sampled_from(["attach", "remove", "rename", "shrink"]), st.integers(0, 99)), max_size=8))
def test_undo_and_redo_pass_through_every_state(edits):
    scene = street()
    history, states = History(scene), [snapshot(scene)]
    for number, (edit, choice) in enumerate(edits):
        nodes = list(scene.walk())
        node = nodes[choice % len(nodes)]
        with history.step():
            if edit == "attach" or node is scene:
                node.attach(node.mask, "fog")
            elif edit == "shrink":
                node.reshape(node.shape - block(0, 0, node.box.x0 + 11, 40))
            else:
                node.remove() if edit == "remove" else node.rename(f"thing {number}")
        states.append(snapshot(scene))
    for _ in range(2):
        for state in reversed(states):
            assert snapshot(scene) == state
            history.undo()
        for state in states:
            assert snapshot(scene) == state
            history.redo()


def test_a_failed_step_changes_nothing_and_an_undone_node_is_gone():
    scene = street()
    history, before = History(scene), snapshot(scene)
    with pytest.raises(InputError), history.step():
        scene.children[0].remove()
        scene.remove()
    assert (snapshot(scene), len(history.past)) == (before, 0)
    with history.step():
        fog = scene.attach(scene.mask, "fog")
    history.undo()
    with pytest.raises(InputError, match="removed"):
        fog.rename("mist")
    assert scene.attach(scene.mask, "rain").id > fog.id


def test_history_is_bounded():
    scene = street()
    history, weights = History(scene), []
    for _ in range(2 * MAX_STEPS):
        with history.step():
            fog = scene.attach(scene.mask, "fog")
        with history.step():
            fog.remove()
        weights.append(history.weight)
    assert weights[0] < weights[MAX_STEPS] == weights[-1]


def test_a_notebook_shows_the_picture_and_labels_as_text():
    scene = street()
    node = scene.attach(block(5, 5, 25, 15), '"><img onerror=alert(1)>')
    for shown, size in [(scene, None), (node, (20, 10))]:
        page = shown._repr_html_()
        assert re.findall(r"<(\w+)", page) == ["img", "pre"]
        assert "&lt;img onerror" in page
        picture = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1])))
        assert picture.size == size if size else np.prod(picture.size) > 500_000
