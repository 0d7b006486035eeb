"""What pip installs: our wheel, and the example of a plug-in. `.ci/installs` tries fresh environments."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pages import blocks
from tests.shapes import noise
from virreq_sdk import BundleError, DeviceError, Recognizer
from virreq_sdk.backends.cpu import CpuBackend

ROOT = Path(__file__).parents[1]
PACKAGES = ["virreq_sdk", "export/virreq_export", "training/virreq_training"]
LITTER = shutil.ignore_patterns("__pycache__", ".*", "build", "*.egg-info")


def install(source, target):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return target


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A copy of the source, since a build leaves files in it, and the folder that its wheel was unpacked into."""
    source = tmp_path_factory.mktemp("source")
    for folder in (*PACKAGES, "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, source / folder, ignore=LITTER)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source, install(source, tmp_path_factory.mktemp("site"))


def test_the_wheel_has_every_file_of_the_packages_and_nothing_else(installed):
    source, site = installed
    for package in map(Path, PACKAGES):
        assert files(site / package.name) == files(source / package)
        assert (site / package.name / "py.typed").exists()
    (about,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {about.name, "bin", *(Path(each).name for each in PACKAGES)}
    assert "Apache License" in next(about.rglob("LICENSE")).read_text()


def test_the_installed_demo_runs_outside_the_checkout(installed, recognizer, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(installed[1]), "PYTHONVERBOSE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [installed[1] / "bin/virreq", "demo", "--json", "--effort", "fast"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "person" in [child["label"] for child in json.loads(done.stdout)["root"]["children"]]
    assert str(installed[1] / "virreq_sdk/tree.py") in done.stderr
    assert str(ROOT / "virreq_sdk") not in done.stderr


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path_factory.mktemp("plugin") / "source", ignore=LITTER)
    return install(source, source.with_name("site"))


def test_an_outside_package_adds_a_family(plugin, recognizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(plugin)
        exec("\n".join(blocks("architecture", "python")), {})
        flag = np.full((40, 512, 3), 255, np.uint8)
        flag[:, :100], flag[:, 400:] = (0, 0, 250), (240, 10, 10)
        regions = Recognizer.load("colour-bundle", "cpu").open(flag).decompose(["red", "giraffe", "blue"])
    assert list(regions) == ["red", "blue"]
    assert np.allclose([regions["red"].box, regions["blue"].box], [(400, 0, 512, 40), (0, 0, 100, 40)], atol=1)
    with pytest.raises(BundleError, match=r"'colours'.*install its plug-in"):
        Recognizer.load("colour-bundle", "cpu")


@pytest.mark.filterwarnings("ignore:.*UNTRAINED")
def test_an_outside_package_adds_a_backend(plugin, tiny_recognizer, monkeypatch):
    bundle = tiny_recognizer.bundle
    with pytest.raises(DeviceError, match=r"'exact'.*install its plug-in"):
        Recognizer.load(bundle.folder, "exact")
    monkeypatch.syspath_prepend(plugin)
    exact = Recognizer.load(bundle.folder, "exact", threads=1)

    def scores(recognizer):
        return [region.score for region in recognizer.open(noise(64, 96)).decompose(["car", "sky"], False).values()]

    assert exact.device == "exact"
    assert scores(exact) == pytest.approx(scores(Recognizer(CpuBackend(bundle, 1, "fp32"))), abs=1e-6)
    assert scores(exact) != pytest.approx(scores(tiny_recognizer), abs=1e-6)
