"""What holds for every pairing of model families, trained or not."""

import io
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from tests.shapes import disc, rectangle, snapshot
from virreq_sdk import InputError, Knowledge, Label
from virreq_sdk.demo import installed_photo
from virreq_sdk.tree import Request

SHAPE = (200, 300)
LABELS = ["table", "cup", "spoon", "saucer"]
CUP = (145, 60)
AROUND_CUP = disc(SHAPE, 145, 80, 70)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / "coffee.png"
    Image.open(installed_photo("coffee.png")).resize(SHAPE[::-1]).save(path)
    return path


@pytest.fixture(scope="module")
def shared_scene(any_recognizer, photo):
    return any_recognizer.open(photo)


@pytest.fixture
def scene(shared_scene):
    """An empty tree, on features that are computed once."""
    for child in shared_scene.children:
        child.discard()
    shared_scene.requests, shared_scene.removed = [], []
    return shared_scene


def shapes(regions):
    return {label: region.shape for label, region in regions.items()}


def assert_disjoint(nodes):
    assert not any(first.shape.overlap(second.shape) for first, second in combinations(nodes, 2))


def assert_sound(node):
    rows, columns = np.nonzero(node.mask)
    assert (node.mask.dtype, node.mask.shape, node.area) == (bool, SHAPE, len(rows))
    assert node.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert isinstance(node.score, float)
    assert 0 <= node.score <= 1
    assert node in node.parent.children
    assert not (node.mask & ~node.parent.mask).any()


def test_a_scene_is_the_root(scene):
    assert (scene.kind, scene.parent, scene.box, scene.score) == ("scene", None, (0, 0, 300, 200), None)
    assert scene.mask.all()
    assert scene.others.all()


@pytest.mark.parametrize("others", [True, False])
@pytest.mark.parametrize("whole", [True, False], ids=["scene", "attached"])
def test_regions_are_disjoint_inside_the_node_and_in_order(scene, whole, others):
    node = scene if whole else scene.attach(AROUND_CUP, "cup", kind="instance")
    regions = node.decompose(LABELS, others=others)
    assert list(regions) == [label for label in LABELS if label in regions]
    assert list(regions.values()) == node.children
    assert_disjoint(regions.values())
    for label, region in regions.items():
        assert (region.label, region.kind) == (label, "region")
        assert_sound(region)
    assert node.others.sum() == node.area - sum(region.area for region in regions.values())
    assert others or not node.others.any()
    assert node.requests == [Request("regions", tuple(LABELS), exhaustive=True)]


def test_a_single_pixel_can_be_split(scene):
    corner = scene.attach(rectangle(SHAPE, 299, 199, 300, 200), "crumb")
    assert [region.area for region in corner.decompose(LABELS, others=False).values()] == [1]


def test_results_carry_the_name_as_typed(scene):
    assert list(scene.decompose([Label("Café_Table", ("table",))], others=False)) == ["Café_Table"]


def test_asking_again_replaces_the_models_regions(scene):
    attached = scene.attach(AROUND_CUP, "cup")
    old = scene.decompose(["table"], others=False)["table"]
    new = scene.decompose(["cup"], others=False)["cup"]
    assert scene.children == [attached, new]
    assert np.array_equal(attached.mask, AROUND_CUP)
    with pytest.raises(InputError, match="removed"):
        old.decompose(["leg"])


@pytest.mark.parametrize("labels", [LABELS, ["sky"]])
def test_asking_again_keeps_a_region_with_a_users_work(scene, labels):
    region = next(iter(scene.decompose(LABELS, others=False).values()))
    region.attach(region.mask, "stain")
    before = snapshot(region)
    regions = scene.decompose(labels, others=False)
    assert region.parent is scene
    assert snapshot(region) == before
    assert_disjoint(regions.values())
    assert sum(each.area for each in regions.values()) == scene.area


def test_every_probe_adds_a_node(scene):
    regions = scene.decompose(LABELS, others=False)
    first, second, unnamed = scene.probe(CUP, "cup"), scene.probe(np.add(CUP, 0.5), "cup"), scene.probe(CUP)
    assert scene.children == [*regions.values(), first, second, unnamed]
    assert first.shape == second.shape
    assert (first.label, first.kind, unnamed.label) == ("cup", "instance", "object")
    assert_sound(first)


def test_a_region_cuts_its_instance_and_the_scene_does_not(scene):
    whole = scene.probe(CUP, "cup")
    left = rectangle(SHAPE, 0, 0, CUP[0] + 1, 200)
    region = scene.attach(left, "cup")
    cut = region.probe(CUP)
    assert (cut.label, cut.parent, cut.path) == ("cup", region, whole.path)
    assert np.array_equal(cut.mask, whole.mask & left)
    assert scene.probe(CUP, "cup").shape == whole.shape
    assert region.probe((290, 10)) is None
    assert region.children == [cut]


def test_refining_corrects_in_place_and_clips_descendants(scene):
    cup = scene.probe(CUP, "cup")
    before, part = cup.mask, cup.attach(np.ones(SHAPE, bool), "glaze")
    assert cup.refine(box=(100, 20, 190, 100), include=[(150, 70)], exclude=[(120, 30)]) is cup
    assert scene.children == [cup]
    assert not np.array_equal(cup.mask, before)
    assert np.array_equal(part.mask, cup.mask)
    assert_sound(cup)


def test_attached_nodes_have_no_score_and_can_be_refined(scene):
    given = AROUND_CUP.copy()
    cup = scene.attach(given, "cup", kind="instance")
    given[:] = cup.mask[:] = False
    assert np.array_equal(cup.mask, AROUND_CUP)
    cup.refine(box=(85, 10, 205, 150))
    assert cup.score is None
    assert not np.array_equal(cup.mask, AROUND_CUP)


def test_a_removed_node_takes_no_requests(scene):
    region = scene.decompose(["cup"], others=False)["cup"]
    cup = region.probe(CUP)
    region.remove()
    assert (scene.children, [removed.label for removed in scene.removed]) == ([], ["cup"])
    for request in (region.remove, lambda: cup.decompose(LABELS), lambda: cup.refine(include=[CUP])):
        with pytest.raises(InputError, match="removed"):
            request()


def test_bad_requests_change_nothing(scene):
    region = scene.decompose(["cup"], others=False)["cup"]
    cup = scene.attach(AROUND_CUP, "cup", kind="instance")
    before = snapshot(scene)
    for request, cause in [
        (lambda: scene.decompose("cup"), "is a list"),
        (lambda: scene.decompose(["cup", ""]), "empty"),
        (lambda: scene.decompose(["cup", "Cup"]), "repeated"),
        (lambda: scene.probe((100, 250)), r"outside the 300x200 image: points are \(x, y\)"),
        (lambda: scene.probe((-0.5, 5)), "outside"),
        (lambda: scene.probe(np.zeros((3, 2))), "expected a point"),
        (lambda: scene.probe((np.nan, 5)), "expected a point"),
        (lambda: scene.probe(CUP, " "), "empty"),
        (lambda: scene.attach(AROUND_CUP.T, "cup"), "shape"),
        (lambda: scene.attach(np.zeros(SHAPE, bool), "cup"), "empty"),
        (lambda: scene.attach(AROUND_CUP, "cup", kind="scene"), "kind"),
        (lambda: region.refine(include=[CUP]), "only an instance"),
        (lambda: cup.refine(), "needs a box"),
        (lambda: cup.refine(include=CUP), "list of points"),
        (lambda: cup.refine(box=(50, 50, 10, 10)), "holds no pixel"),
        (lambda: cup.refine(include=[CUP], exclude=[CUP]), "both"),
        (scene.remove, "scene cannot be removed"),
    ]:
        with pytest.raises(InputError, match=cause) as refusal:
            request()
        assert "\n" not in str(refusal.value)
    assert snapshot(scene) == before


def test_every_form_of_an_image_is_the_same_scene_and_is_copied(any_recognizer, scene, photo):
    rgb = np.array(Image.open(photo))
    bgr = rgb[..., ::-1].copy()
    scenes = [any_recognizer.open(source) for source in (str(photo), photo.read_bytes(), Image.open(photo), rgb)]
    scenes.append(any_recognizer.open(bgr, channels="bgr"))
    rgb[:] = bgr[:] = 0
    assert all(np.array_equal(each.crop(), scene.crop()) for each in scenes)
    assert shapes(scenes[-1].decompose(LABELS, others=False)) == shapes(scene.decompose(LABELS, others=False))


@pytest.mark.parametrize("strict", [False, True])
def test_parse_alternates_regions_and_disjoint_instances(any_recognizer, scene, photo, strict):
    knowledge = Knowledge(things={"cup": [] if strict else ["coffee", "handle"], "spoon": []}, stuff=["table"])
    parsed = any_recognizer.parse(photo, knowledge, min_score=0.05, min_area=900, strict=strict)
    instances = [node for node in parsed.walk() if node.kind == "instance"]
    assert parsed.requests == [Request("regions", ("cup", "spoon", "table"), True, knowledge.version)]
    assert parsed.find("cup", kind="instance") or parsed.untrained
    assert_disjoint(parsed.children)
    assert_disjoint(instances)
    for node in list(parsed.walk())[1:]:
        assert_sound(node)
        assert node.area >= 900
        assert node.path in [("cup",), ("spoon",), ("table",), ("cup", "coffee"), ("cup", "handle")]
    for instance in instances:
        assert instance.in_own_region
        assert instance.label != "table"
        assert instance.score >= 0.05
        assert bool(instance.requests) == (instance.label == "cup" and not strict)
    if strict:
        asked = shapes(scene.decompose(["cup", "spoon", "table"]))
        assert all(region.shape == asked[region.label] for region in parsed.children)


def test_a_restored_tree_goes_on_where_it_stopped(any_recognizer, scene, photo, tmp_path):
    regions = shapes(scene.decompose(LABELS, others=False))
    scene.probe(CUP, "cup")
    scene.save(photo.with_suffix(".json"))
    restored = any_recognizer.restore(photo.with_suffix(".json"))
    assert snapshot(restored) == snapshot(scene)
    assert restored.untrained == (not any_recognizer.bundle.trained)
    assert shapes(restored.decompose(LABELS, others=False)) == regions

    scene.save(tmp_path / "alone.json")
    alone = any_recognizer.restore(tmp_path / "alone.json")
    alone.render().save(io.BytesIO(), "PNG")
    assert str(alone) == str(scene)
    with pytest.raises(InputError, match="need the image"):
        alone.decompose(LABELS)
    with pytest.raises(InputError, match="hash differs"):
        any_recognizer.restore(tmp_path / "alone.json", image=np.zeros((*SHAPE, 3), np.uint8))
    assert any_recognizer.restore(tmp_path / "alone.json", image=photo).responder


def test_features_are_a_cache(any_recognizer, scene, monkeypatch):
    def ask():
        return shapes(scene.decompose(LABELS, others=False)), scene.probe(CUP, "cup").shape

    def counted(encode):
        return lambda *arguments: passes.append(encode) or encode(*arguments)

    first, passes = ask(), []
    for family in (any_recognizer.type1, any_recognizer.type2):
        monkeypatch.setattr(family, "encode", counted(family.encode))
    assert (ask(), len(passes)) == (first, 0)
    scene.close()
    assert (ask(), len(passes)) == (first, 2)
