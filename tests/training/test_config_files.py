"""Configs and corrected trees as people save them."""

import pytest

from benchmarks.refusals import ALIAS_BOMB
from tests.labelled import random_tree, save_trees
from virreq_export.distill.labelling import _is_corrected
from virreq_sdk import InputError
from virreq_sdk.images import Photo
from virreq_training.recipe import Recipe

TEXT = "extends: laptop-segformer\noptimiser:\n  rate: 0.5\n"


@pytest.mark.parametrize("text", [TEXT.replace(" ", "\xa0"), TEXT.replace("\n", "\t\n\t\n")])
def test_a_pasted_config_is_the_clean_one(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text, "utf-8")
    assert Recipe.load(tmp_path / "mine.yaml") == Recipe.load("laptop-segformer", ["optimiser.rate=0.5"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT + "optimiser:\n  clip: 1\n", "line 4: the key 'optimiser' is repeated"),
        (TEXT + "seed: 2027-13-01\n", "month"),
        (ALIAS_BOMB.replace("things", "extends"), "10,000 values"),
        ("data: " + "[" * 900, "16 levels"),
    ],
    ids=range(4),
)
def test_a_config_that_would_be_misread_or_never_end_is_refused(text, cause, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.yaml.*{cause}"):
        Recipe.load(tmp_path / "mine.yaml")


def test_distilling_sees_a_corrected_tree_in_utf16(tmp_path):
    tree, image = save_trees(tmp_path, [random_tree(1)]) / "0.json", tmp_path / "0.jpg"
    tree.write_text(tree.read_text(), "utf-16")
    assert _is_corrected(tree, image, Photo.open(image))
