"""The manual's examples run as they are printed, and its links lead somewhere.

Those on batches, serving, the ecosystem and plug-ins run beside the tests of their topics. Commands that train or
export would take minutes, so only their options are checked.
"""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import pytest
import typer

from tests.pages import DOCS, PAGES, blocks, text
from tests.test_batch import write_video
from tests.test_readers import pascal_part
from virreq_sdk import Recognizer
from virreq_sdk.cli import build_app, run
from virreq_sdk.demo import installed_photo
from virreq_training.recipe import Recipe


def commands(page):
    """The arguments of each `virreq` command in a block."""
    lines = "".join(blocks(page, "bash|sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)(?:^|&& )virreq ([^&\n]*)", lines)]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", text(page))


@pytest.fixture(scope="module")
def readers_folder(recognizer, tiny_bundle, tmp_path_factory):
    """What the pages assume: the demo's results, the YAML example, photographs, a dataset, a camera and a bundle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        load, capture = Recognizer.load, cv2.VideoCapture
        patch.setattr(Recognizer, "load", lambda bundle=None, *rest, **_: load(bundle, *rest) if bundle else recognizer)
        write_video("camera.avi", 1)
        patch.setattr(cv2, "VideoCapture", lambda _: capture("camera.avi"))
        Path("street.yaml").write_text(blocks("knowledge", "yaml")[0])
        Path("photos").mkdir()
        shutil.copy(installed_photo("rocket.jpg"), "photos")
        shutil.copytree(tiny_bundle, "my-bundle")
        pascal_part(Path("pascal-part"))
        assert run(["demo"]) == 0
        yield


@pytest.mark.parametrize(
    "page", ["../README", "requests", "knowledge", "trees", "teaching", "datasets", "evaluation", "gpu", "networks"]
)
def test_python_examples(readers_folder, page):
    examples = blocks(page, "python")
    assert examples
    exec("\n".join(examples), {})


def test_commands(readers_folder):
    on_the_dataset = [each for page in ("datasets", "evaluation") for each in commands(page) if "pascal-part/" in each]
    for arguments in [*commands("cli"), *on_the_dataset[:2]]:
        assert run(arguments) == 0, arguments


def test_every_command_in_the_manual_has_valid_options():
    known = typer.main.get_command(build_app()).commands
    found = [each for page in PAGES for each in commands(page)]
    assert len(found) > 30
    for name, *arguments in found:
        known[name].make_context(name, arguments)
    assert not [name for name in known if not re.search(rf"\b{name}\b", text("cli"))]


def test_the_example_of_a_training_config_loads(readers_folder):
    Path("mine.yaml").write_text(blocks("training", "yaml")[0])
    assert Recipe.load("mine.yaml").steps == 4000


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    here = (DOCS / f"{page}.md").resolve()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = here.parent / name if name else here
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target.with_suffix("")))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES[2:] if f"(docs/{page}.md" not in text("../README")]
