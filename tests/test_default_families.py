"""The default bundle on real photographs: what is found, what is not, and where its edges lie."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from threadpoolctl import threadpool_info, threadpool_limits

from virreq_sdk import Knowledge, Label, Recognizer
from virreq_sdk.blas import one_blas_thread
from virreq_sdk.demo import installed_photo
from virreq_sdk.models.edges import Guide


def share(node, box):
    """How much of a box (x0, y0, x1, y1) a node covers."""
    return node.mask[box[1] : box[3], box[0] : box[2]].mean()


@pytest.fixture(scope="module")
def astronaut(recognizer):
    return recognizer.open(installed_photo("astronaut.png"))


@pytest.fixture(scope="module")
def motorcycle(recognizer):
    return recognizer.open(installed_photo("motorcycle_left.png"))


FACE, SUIT, FLAG, BACKDROP = (195, 90, 255, 160), (110, 280, 200, 400), (5, 10, 60, 150), (315, 10, 345, 120)
ENGINE, FLOOR = (300, 240, 420, 330), (20, 450, 400, 495)


def test_one_label_finds_that_thing_and_not_the_whole_picture(astronaut, motorcycle):
    person = astronaut.decompose(["person"])["person"]
    assert share(person, FACE) > 0.95 and share(person, SUIT) > 0.7 and share(person, FLAG) < 0.05
    flag = astronaut.decompose(["flag"])["flag"]
    assert share(flag, FLAG) > 0.9 and share(flag, FACE) == 0
    bike = motorcycle.decompose(["motorcycle"])["motorcycle"]
    assert share(bike, ENGINE) > 0.95 and share(bike, FLOOR) < 0.05
    floor = motorcycle.decompose(["floor"])["floor"]
    assert share(floor, FLOOR) > 0.9 and share(floor, ENGINE) < 0.05


@pytest.mark.parametrize("absent", ["giraffe", "pizza", "sailing boat", "snow", "sea", "piano"])
def test_what_is_not_there_is_not_found(astronaut, motorcycle, absent):
    for scene, present in ((astronaut, "person"), (motorcycle, "motorcycle")):
        assert scene.decompose([absent]) == {}
        assert list(scene.decompose([absent, present])) == [present]


def test_a_part_that_is_not_there_is_not_found(astronaut, motorcycle):
    assert astronaut.probe((225, 300), "person").decompose(["wheel", "beak"]) == {}
    parts = motorcycle.probe_box((115, 75, 690, 450), "motorcycle").decompose(["leaf", "wheel", "paw", "beak"])
    assert list(parts) == ["wheel"]
    assert share(parts["wheel"], (660, 330, 675, 380)) > 0.5 and share(parts["wheel"], (360, 175, 450, 215)) < 0.1


@pytest.mark.xfail(strict=True, reason="a known error: the words for the part and its parent are alike")
def test_a_motorcycle_has_no_keyboard(motorcycle):
    assert motorcycle.probe_box((115, 75, 690, 450), "motorcycle").decompose(["keyboard"]) == {}


def test_a_part_does_not_spread_over_what_was_not_named(astronaut):
    parts = astronaut.probe((225, 300), "person").decompose(["face", "hair"])
    assert share(parts["face"], FACE) > 0.9 and share(parts["face"], SUIT) == share(parts["hair"], SUIT) == 0


def test_a_wide_word_finds_its_kinds(recognizer, motorcycle):
    assert share(motorcycle.decompose(["vehicle"])["vehicle"], ENGINE) > 0.9
    cat = recognizer.open(installed_photo("chelsea.png"))
    assert share(cat.decompose(["animal"])["animal"], (120, 60, 340, 240)) > 0.9
    assert cat.decompose(["vehicle"]) == {}


def test_a_synonym_finds_what_the_name_does_not(motorcycle):
    assert motorcycle.decompose(["pony"]) == {}
    assert share(motorcycle.decompose([Label("pony", ("motorbike",))])["pony"], ENGINE) > 0.9


def test_the_label_decides_between_a_part_and_the_whole(recognizer, motorcycle):
    bike, seat = (motorcycle.probe((230, 175), label) for label in ("motorcycle", "seat"))
    assert share(bike, ENGINE) > 0.9 and share(seat, ENGINE) < 0.01 and seat.area > 5000
    scene = recognizer.open(installed_photo("chelsea.png"))
    cat, eye = (scene.probe((172, 115), label) for label in ("cat", "eye"))
    assert cat.area > scene.area / 2 and 2000 < eye.area < 5000


def test_parse_finds_one_object_with_parts_that_stay_parts(recognizer):
    scene = recognizer.parse(installed_photo("motorcycle_left.png"), Knowledge("motorcycle[wheel*, seat, engine]"))
    (bike,) = scene.find("motorcycle", "instance")
    assert share(bike, ENGINE) > 0.9 and share(bike, FLOOR) < 0.05
    wheels = sorted(bike.find("wheel", "instance"), key=lambda node: node.area)[-2:]
    assert sorted(wheel.box[0] > ENGINE[0] for wheel in wheels) == [False, True]
    assert all(wheel.area > 5000 and share(wheel, ENGINE) < 0.05 for wheel in wheels)


@pytest.mark.parametrize("point", [(225, 125), (200, 330)])
def test_a_click_finds_the_whole_person_across_the_helmets_ring(astronaut, point):
    person = astronaut.probe(point, "person")
    assert share(person, SUIT) > 0.9 and share(person, FACE) > 0.9


def test_parse_finds_one_astronaut(recognizer):
    (person,) = recognizer.parse(installed_photo("astronaut.png"), Knowledge("person")).find("person", "instance")
    assert share(person, SUIT) > 0.9 and share(person, FACE) > 0.9 and share(person, BACKDROP) < 0.05


@pytest.mark.xfail(strict=True, reason="a known error: the helmet's ring is taken for a second head")
def test_the_astronaut_has_one_head(recognizer):
    scene = recognizer.parse(installed_photo("astronaut.png"), Knowledge("person[head*, torso]"))
    (head,) = scene.find("head", "instance")
    assert share(head, FACE) > 0.9 and share(head, SUIT) == 0


def test_a_plain_area_gets_one_label():
    pixels = np.random.default_rng(0).integers(256, size=(80, 160, 3), dtype=np.uint8)
    pixels[:40] = 230
    shares = np.random.default_rng(1).dirichlet(np.ones(3), (10, 20)).astype(np.float32)
    levelled = Guide(pixels, (20, 10)).level(shares.reshape(-1, 3).T).T.reshape(shares.shape)
    np.testing.assert_allclose(levelled[:5], np.broadcast_to(shares[:5].mean(axis=(0, 1)), (5, 20, 3)), atol=1e-5)
    np.testing.assert_array_equal(levelled[5:], shares[5:])


def test_a_click_is_the_same_whether_or_not_its_label_was_asked_for(recognizer):
    fresh, asked = (recognizer.open(installed_photo("motorcycle_left.png")) for _ in range(2))
    asked.decompose(["floor", "seat", "motorcycle"])
    for label in ("motorcycle", "seat"):
        assert (fresh.probe((230, 175), label).mask != asked.probe((230, 175), label).mask).sum() < 5


def test_edges_follow_the_image_and_not_the_patch_grid(recognizer):
    """Patches here are 14 pixels wide, so an outline within 3 pixels cannot come from them."""
    picture, truth = Image.new("RGB", (560, 420), (40, 90, 220)), Image.new("1", (560, 420))
    outline = [(103, 97), (431, 61), (467, 333), (271, 279), (131, 359)]
    grass = Image.open(installed_photo("grass.png")).resize(picture.size)
    ImageDraw.Draw(truth).polygon(outline, fill=1)
    picture.paste(Image.merge("RGB", [grass.point(lambda v, k=k: int(v * k)) for k in (0.5, 1.2, 0.2)]), mask=truth)
    found = recognizer.open(picture).decompose(["grass", "blue sky"], others=False)["grass"].mask
    length = np.linalg.norm(np.subtract(outline, np.roll(outline, 1, axis=0)), axis=1).sum()
    assert (found != np.asarray(truth)).sum() / length < 3


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_every_effort_finds_the_object(recognizer, effort):
    other = Recognizer(recognizer.backend, effort)
    scene = other.open(installed_photo("motorcycle_left.png"))
    regions = scene.decompose(["motorcycle", "giraffe"])
    assert list(regions) == ["motorcycle"]
    assert share(regions["motorcycle"], ENGINE) > 0.95 and share(regions["motorcycle"], FLOOR) < 0.05
    assert sum(region.area for region in scene.decompose(["motorcycle", "floor"], others=False).values()) == scene.area
    assert other.identity != recognizer.identity


def test_blas_has_one_thread_only_while_a_request_runs():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["filepath"] == numpy_blas}

    numpy_blas = next(each["filepath"] for each in threadpool_info() if "numpy" in each["filepath"])
    with threadpool_limits(2):
        with one_blas_thread:
            with one_blas_thread:
                pass
            assert threads() == {1}
        assert threads() == {2}
