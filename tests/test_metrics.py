import gc
import weakref

import numpy as np
import pytest
from hotcoco.panoptic import PanopticEval
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score

from tests.labelled import SHAPE, SIZE, STREET, box, random_tree, save_ids, stuff, thing, tree
from virreq_sdk import InputError, Knowledge, Scene
from virreq_sdk.metrics import Scorer

seeds = st.integers(0, 10_000)
LABELS = [concept.label.name for concept in STREET.concepts]
THINGS = LABELS[: len(STREET.things)]


def scored(pairs, knowledge=STREET, **options):
    scorer = Scorer(knowledge, **options)
    for truth, prediction in pairs:
        scorer.add(truth, prediction)
    return scorer.scores()


def figures(scores):
    return [scores.hpq, scores.pq, scores.part_pq, scores.ap, *scores.miou.values()]


def worked_example():
    def at(*corners):
        return box(*corners, shape=(12, 30))

    def whole(label, corners, **parts):
        return thing(label, at(*corners), *(stuff(name, at(*part)) for name, part in parts.items()))

    def with_road(things, void):
        free = ~void
        for each in things:
            free[each.mask.box.slices()] = False
        return tree(*things, stuff("road", free), knowledge=Knowledge.load("cpp"), size=(30, 12))

    truth = [
        whole("person", (0, 0, 4, 10), head=(0, 0, 4, 2), torso=(0, 2, 4, 6), leg=(0, 6, 4, 10)),
        whole("person", (6, 0, 10, 10), head=(6, 0, 10, 2), torso=(6, 2, 10, 6), leg=(6, 6, 10, 10)),
        whole("car", (12, 0, 22, 6), window=(12, 0, 22, 2), chassis=(12, 2, 22, 6)),
        whole("car", (24, 0, 30, 4), chassis=(24, 0, 30, 4)),
        thing("person", at(12, 7, 18, 12), role="crowd"),
    ]
    prediction = [
        whole("person", (0, 1, 4, 10), head=(0, 1, 4, 2), torso=(0, 2, 4, 7), leg=(0, 7, 4, 10)),
        whole("person", (6, 0, 10, 10), head=(6, 0, 10, 5), torso=(6, 5, 10, 6), leg=(6, 6, 10, 10)),
        whole("car", (13, 0, 23, 6), window=(13, 0, 23, 2), chassis=(13, 2, 23, 5), wheel=(13, 5, 23, 6)),
        whole("car", (24, 6, 28, 10), chassis=(24, 6, 28, 10)),
        whole("person", (12, 7, 16, 12), torso=(12, 7, 16, 12)),
    ]
    return with_road(truth, at(0, 10, 10, 12)), with_road(prediction, at(0, 0, 0, 0))


def test_worked_example():
    """The figures were computed with exact fractions; PQ and PartPQ also by their official evaluators."""
    by_mask, by_score = (scored([worked_example()], Knowledge.load("cpp"), gate=gate) for gate in ("mask", "score"))
    found = [by_mask.pq, by_mask.part_pq, by_mask.hpq, by_score.hpq]
    assert found == pytest.approx([67.0574, 55.4608, 46.7327, 33.1433], abs=1e-4)
    classes = {row.path: row.hpq / 100 for row in by_mask.classes if len(row.path) == 1}
    assert classes == pytest.approx({("road",): 62 / 95, ("person",): 61 / 120, ("car",): 114 / 473})


def segments(scene):
    """(label, pixels, is a crowd, score) at level 1, straight from the arrays."""
    for region in scene.children:
        if region.label not in THINGS:
            yield region.label, region.mask, False, None
            continue
        yield from ((region.label, each.mask, False, each.score) for each in region.children)
        if region.others.any():
            yield region.label, region.others, True, None


def random_pairs(seed, **options):
    return [
        (random_tree(n, **options), random_tree(n, jitter=1, **options)) for n in range(100 * seed, 100 * seed + 12)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_ap_equals_pycocotools(seed):
    pairs = random_pairs(seed, exhaustive=True, depth=1)

    def entries(side):
        return [
            {"image_id": n, "category_id": LABELS.index(label), "iscrowd": int(crowd), "score": score}
            | {"segmentation": coco.encode(np.asfortranarray(pixels, np.uint8)), "area": int(pixels.sum())}
            for n, pair in enumerate(pairs)
            for label, pixels, crowd, score in segments(pair[side])
            if label in THINGS
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n, "width": SIZE[0], "height": SIZE[1]} for n in range(len(pairs))],
        "categories": [{"id": n} for n in range(len(THINGS))],
        "annotations": [entry | {"id": n} for n, entry in enumerate(entries(0), 1)],
    }
    truth.createIndex()
    oracle = COCOeval(truth, truth.loadRes(entries(1)), "segm")
    for step in (oracle.evaluate, oracle.accumulate, oracle.summarize):
        step()
    assert 0.02 < oracle.stats[0] < 0.9
    assert scored(pairs).ap == pytest.approx(100 * oracle.stats[0], abs=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_pq_equals_hotcoco(seed, tmp_path):
    pairs = random_pairs(seed, depth=1)

    def panoptic(side):
        annotations = []
        for n, pair in enumerate(pairs):
            ids, infos = np.zeros((*SHAPE, 3), np.uint8), []
            for number, (label, pixels, crowd, _) in enumerate(segments(pair[side]), 1):
                ids[pixels, 0] = number
                infos.append({"id": number, "category_id": LABELS.index(label) + 1, "iscrowd": int(crowd)})
                infos[-1]["area"] = int(pixels.sum())
            save_ids(tmp_path / str(side) / f"{n}.png", ids)
            annotations.append({"image_id": n, "file_name": f"{n}.png", "segments_info": infos})
        return {
            "images": [{"id": n, "file_name": "", "width": SIZE[0], "height": SIZE[1]} for n in range(len(pairs))],
            "categories": [{"id": n, "name": name, "isthing": int(name in THINGS)} for n, name in enumerate(LABELS, 1)],
            "annotations": annotations,
        }

    oracle = PanopticEval(panoptic(0), panoptic(1), gt_folder=tmp_path / "0", pred_folder=tmp_path / "1")
    oracle.run()
    expected = oracle.results()["All"]["pq"]
    assert 0.1 < expected < 0.95
    assert scored(pairs).pq == pytest.approx(100 * expected, abs=1e-9)


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.parametrize("exhaustive", [False, True])
def test_iou_equals_scikit_learn(level, exhaustive):
    pairs = random_pairs(level, exhaustive=exhaustive)
    paths = sorted({node.path for pair in pairs for scene in pair for node in scene.walk() if len(node.path) == level})
    maps = np.full((2, len(pairs), *SHAPE), -1)
    for n, pair in enumerate(pairs):
        for side, scene in enumerate(pair):
            for node in (node for node in scene.walk() if len(node.path) == level):
                maps[side, n][node.mask] = paths.index(node.path)
    true, guessed = maps[:, (maps[0] >= 0) | (exhaustive and level == 1)]
    present = sorted({*true.tolist(), *guessed.tolist()} - {-1})
    expected = jaccard_score(true, guessed, labels=present, average="macro")
    assert scored(pairs).miou[level] == pytest.approx(100 * expected)


@given(seeds, st.booleans(), st.sampled_from(["mask", "score"]), st.booleans())
def test_truth_against_itself_is_100(seed, exhaustive, gate, instances):
    truths = [random_tree(seed + n, exhaustive=exhaustive) for n in range(3)]
    found = [
        value
        for value in figures(scored(zip(truths, truths, strict=True), gate=gate, instances=instances))
        if value is not None
    ]
    assert len(found) >= 3 and found == pytest.approx([100] * len(found))


@given(seeds)
def test_scores_lie_in_range_and_ignore_the_order_of_images(seed):
    pairs = random_pairs(seed)[:3]
    forth, back = scored(pairs), scored(pairs[::-1])
    assert all(value is None or 0 <= value <= 100 + 1e-9 for value in figures(forth))
    assert [forth.hpq, forth.pq, forth.part_pq] == pytest.approx([back.hpq, back.pq, back.part_pq])
    assert figures(scored(pairs * 2))[:3] == pytest.approx(figures(forth)[:3])


@given(seeds)
def test_without_parts_both_gates_agree_and_differ_from_pq_only_on_ties(seed):
    flat = Knowledge(things=THINGS, stuff="road, sky")
    pairs = random_pairs(seed)[:3]
    by_mask, by_score = (scored(pairs, flat, gate=gate) for gate in ("mask", "score"))
    assert by_mask.hpq == by_score.hpq and by_mask.part_pq == by_mask.pq
    assert by_mask.hpq is None or by_mask.hpq >= by_mask.pq - 1e-9


@given(seeds)
def test_an_empty_prediction_scores_0(seed):
    scores = scored([(random_tree(seed, crowds=False), Scene(SIZE))])
    assert scores.hpq == scores.pq == 0 and not any(figures(scores))


def test_half_is_a_match_for_hpq_but_not_for_pq():
    truth = tree(thing("door", box(0, 0, 8, 8)))
    halves = tree(thing("door", box(0, 0, 4, 8)), thing("door", box(4, 0, 8, 8)))
    scores = scored([(truth, halves)])
    assert (scores.pq, scores.hpq) == (0, pytest.approx(100 * 0.5 / 1.5))


def test_hpq_reaches_the_third_level():
    def car(handle):
        door = thing("door", box(0, 0, 10, 10), stuff("handle", handle), stuff("window", box(0, 0, 10, 4)))
        return tree(thing("car", box(0, 0, 20, 10), door, thing("wheel", box(12, 6, 16, 10))))

    scores = scored([(car(box(0, 6, 4, 8)), car(box(0, 6, 3, 8)))])
    assert (scores.pq, scores.part_pq) == (100, 100)
    assert scores.hpq == pytest.approx(100 * ((3 / 4 + 1) / 2 + 1) / 2)


@pytest.mark.parametrize(("exhaustive", "expected"), [(False, 100), (True, 50)])
def test_not_labelled_is_not_the_same_as_not_there(exhaustive, expected):
    head, leg = stuff("head", box(0, 0, 8, 4)), stuff("leg", box(0, 10, 8, 16))
    person = thing("person", box(0, 0, 8, 16), head, exhaustive=exhaustive)
    assert scored([(tree(person), tree(thing("person", box(0, 0, 8, 16), head, leg)))]).hpq == expected

    door, invented = thing("door", box(0, 0, 8, 8), score=0.5), thing("door", box(20, 0, 28, 8), score=0.9)
    scores = scored([(tree(door, exhaustive=exhaustive), tree(door, invented))])
    assert (scores.ap, scores.miou[1]) == pytest.approx((expected, expected))


def test_a_class_that_was_never_asked_for_is_not_known_to_be_absent():
    truth = tree(stuff("road", box(0, 16, 48, 32)), knowledge=Knowledge(stuff="road"), exhaustive=True)
    assert scored([(truth, tree(stuff("road", box(0, 16, 48, 32)), stuff("sky", box(0, 0, 48, 16))))]).pq == 100


def test_a_true_instance_without_parts_is_a_leaf_for_hpq_and_a_crowd_for_part_pq():
    head = stuff("head", box(0, 0, 8, 4))
    truth = tree(thing("person", box(0, 0, 8, 16), head), thing("person", box(20, 0, 28, 16)))
    second = thing("person", box(20, 0, 28, 12), stuff("leg", box(20, 0, 28, 12)))
    scores = scored([(truth, tree(thing("person", box(0, 0, 8, 16), head), second))])
    assert (scores.hpq, scores.part_pq) == pytest.approx((100 * (1 + 0.75) / 2, 100))


def test_a_truth_without_instances_takes_all_predicted_ones_as_one():
    truth = tree(stuff("person", box(0, 0, 16, 8), stuff("head", box(0, 0, 16, 4))))
    two = [thing("person", box(x, 0, x + 8, 8), stuff("head", box(x, 0, x + 8, 4))) for x in (0, 8)]
    scores = scored([(truth, tree(*two))], instances=False)
    assert (scores.hpq, scores.pq, scores.ap) == (100, 100, None)


def test_instances_count_with_or_without_their_region():
    probed = Scene(SIZE)
    probed.attach(box(0, 0, 8, 8), "door", "instance")
    assert figures(scored([(tree(thing("door", box(0, 0, 8, 8))), probed)]))[:5] == [100] * 5


def test_the_scorer_keeps_no_tree():
    scorer, truth = Scorer(STREET), random_tree(1)
    scorer.add(truth, truth)
    watched = [weakref.ref(node.shape) for node in truth.walk()]
    del truth
    gc.collect()
    assert not any(reference() for reference in watched)


def test_bad_input():
    with pytest.raises(InputError, match="prediction is 4x4, but the truth is 48x32"):
        Scorer(STREET).add(tree(), Scene((4, 4)))
    with pytest.raises(InputError, match="gate"):
        Scorer(STREET, gate="box")
