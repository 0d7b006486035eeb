"""The examples on the pages about requests, knowledge, trees and commands run as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from virreq_sdk import Recognizer
from virreq_sdk.cli import run
from virreq_sdk.demo import installed_photo

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def readers_folder(recognizer, tiny_bundle, tmp_path_factory):
    """What the pages assume: the demo's results, the YAML example, some photographs and a bundle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        load = Recognizer.load
        patch.setattr(Recognizer, "load", lambda bundle=None, *rest: load(bundle, *rest) if bundle else recognizer)
        Path("street.yaml").write_text(blocks("knowledge", "yaml")[0])
        Path("photos").mkdir()
        shutil.copy(installed_photo("rocket.jpg"), "photos")
        shutil.copytree(tiny_bundle, "my-bundle")
        assert run(["demo"]) == 0
        yield


@pytest.mark.parametrize("page", ["requests", "knowledge", "trees", "teaching", "../README"])
def test_python_examples(readers_folder, page):
    examples = blocks(page, "python")
    assert examples
    exec("\n".join(examples), {})


def test_commands(readers_folder):
    lines = "".join(blocks("cli", "bash")).splitlines()
    assert lines
    for line in lines:
        assert run(shlex.split(line)[1:]) == 0, line
