"""Up to the limits of docs/limits.md input is answered, and past them it is refused within a bounded memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.shapes import noise
from virreq_sdk import InputError, Scene, rle
from virreq_sdk.formats import tree_file
from virreq_sdk.labels import MAX_LABELS
from virreq_sdk.texts import Texts, unit


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_input_past_each_limit_is_refused_under_a_memory_cap():
    command, one_thread = [sys.executable, "-m", "benchmarks.refusals"], {**os.environ, "OMP_NUM_THREADS": "1"}
    ran = subprocess.run(command, cwd=Path(__file__).parents[1], env=one_thread, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "A label image of noise" in ran.stdout


def test_the_most_labels_are_answered(any_recognizer, monkeypatch):
    width = any_recognizer.type1.texts.embed(["car"]).shape[1]

    def embed(_, prompts):  # the text graph would take minutes
        return unit(np.random.default_rng(0).standard_normal((len(prompts), width), np.float32))

    recognizer = type(any_recognizer)(any_recognizer.backend)  # its own, since families remember their queries
    monkeypatch.setattr(Texts, "embed", embed)
    scene = recognizer.open(noise(64, 48))
    regions = scene.decompose([f"label {number}" for number in range(MAX_LABELS)], others=False)
    assert sum(region.area for region in regions.values()) == 64 * 48


def test_a_tree_that_would_not_open_again_is_not_saved(tmp_path, monkeypatch):
    scene = Scene((50, 30))
    scene.attach(noise(50, 30)[..., 0] > 128, "speckles")
    for module, bound in [(rle, "MAX_LENGTH"), (rle, "MAX_BOX_PIXELS"), (tree_file, "MAX_FILE_BYTES")]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="at most 500 "):
            patch.setattr(module, bound, 500)
            scene.save(tmp_path / "tree.json")
    assert not list(tmp_path.iterdir())
