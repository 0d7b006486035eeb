"""The commands, as a user types them. Most run on the tiny bundle, whose masks do not matter here."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.shapes import noise, scene_of
from virreq_sdk import InputError, Recognizer
from virreq_sdk.batch.summary import SUMMARY
from virreq_sdk.cli import run
from virreq_sdk.default_bundle import default_folder
from virreq_sdk.formats import tree_file

PARSE = "parse --stuff 'road, sky'"


@pytest.fixture
def virreq(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with some photographs."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.jpg", "a.png", "sub/a.jpg", "sub/Café [1].JPG", ".thumbnails/a.png"]):
        path = Path("photos", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(60, 40, seed)).save(path)
    Path("photos/notes.txt").write_text("not an image")

    def virreq(line):
        status = run(shlex.split(line))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err.splitlines())

    return virreq


@pytest.fixture
def tiny(monkeypatch, tiny_recognizer):
    monkeypatch.setattr(Recognizer, "load", lambda *_: tiny_recognizer)


def files(folder="."):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def lines(ran):
    return [json.loads(line) for line in ran.out.splitlines()]


def test_the_demo_runs_without_torch(recognizer, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from virreq_sdk.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", program, "demo"], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert ran.returncode == 0, ran.stderr
    scene = recognizer.restore(tmp_path / "virreq-demo/astronaut.png.json")
    assert str(scene) in ran.stdout
    assert scene.photo
    assert any(node.label == "face" and node.mask[120, 225] for node in scene.walk())
    assert Image.open(tmp_path / "virreq-demo/astronaut.png.virreq.png").width > 1000


def test_importing_the_sdk_and_asking_for_help_load_no_torch():
    program = "import sys, virreq_sdk.cli; virreq_sdk.cli.run([]); assert 'torch' not in sys.modules"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, encoding="utf-8", check=True)
    assert all(name in ran.stdout for name in ("demo", "parse", "decompose", "probe", "embed", "export", "doctor"))


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("pars", 2, "No such command"),
        ("parse", 2, "Missing argument"),
        (f"{PARSE} photos --colour", 2, "--colour"),
        (f"{PARSE} photos --min-score 30", 2, "--min-score"),
        ("parse photos", 1, "say what to look for"),
        ("parse photos --things 'car[wheel'", 1, "']' is missing"),
        ("parse photos --things car --stuff car", 1, "repeated"),
        ("parse photos --knowledge absent.yaml", 1, "neither a file nor a preset"),
        (f"{PARSE} absent.jpg", 1, "absent.jpg does not exist"),
        (f"{PARSE} photos/notes.txt", 1, "is not an image"),
        (f"{PARSE} empty", 1, "no images in empty"),
        (f"{PARSE} photos --out photos/a.jpg", 1, "not a folder"),
        (f"{PARSE} photos --out all.json", 1, "name a folder"),
        ("decompose photos/a.jpg", 1, "name the labels"),
        ("decompose photos/a.jpg car ''", 1, "empty"),
        ("decompose photos/a.jpg car Car", 1, "repeated"),
        ("decompose photos/a.jpg 'car[wheel]'", 1, "plain labels"),
        ("decompose photos car", 1, "is a folder"),
        ("decompose photos/a.jpg wheel --node car", 1, "no node"),
        ("decompose tree.json car", 1, "--image"),
        ("decompose tree.json car --image photos/a.png", 1, "hash differs"),
        ("decompose tree.json car --image photos/a.jpg --out .", 1, "is the input"),
        ("probe photos/a.jpg 20,50", 1, "outside the 60x40 image"),
        ("probe photos/a.jpg 20", 1, "two numbers"),
        ("probe photos/a.jpg 2,2 --label ' '", 1, "empty"),
        ("serve --host 0.0.0.0", 1, "needs a token"),
        ("serve --allow-host example.org", 1, "needs a token"),
        ("teach . --out photos/a.jpg/taught", 1, "not a folder"),
        ("embed", 1, "say what to embed"),
        ("demo --out photos/a.jpg", 1, "not a folder"),
    ],
)
def test_bad_arguments_get_one_line_before_any_bundle_is_loaded(virreq, monkeypatch, line, status, cause):
    monkeypatch.delattr(Recognizer, "load")
    Path("empty").mkdir()
    scene_of("photos/a.jpg").save("empty/tree.json")
    Path("empty/tree.json").rename("tree.json")
    before = files()
    ran = virreq(line)
    assert (ran.status, ran.out, len(ran.err)) == (status, "", 1)
    assert cause in ran.err[0]
    assert files() == before


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        f"{PARSE} photos",
        "decompose photos/a.jpg road",
        "probe photos/a.jpg 2,2",
        "profile default",
        "eval photos",
        "teach photos --out taught",
    ],
)
def test_the_device_threads_and_effort_reach_the_recognizer(virreq, monkeypatch, line):
    def load(_, *settings):
        raise InputError(f"asked for {settings}")

    monkeypatch.setattr(Recognizer, "load", load)
    scene_of("photos/a.jpg").save("photos/a.jpg.json")
    assert virreq(line).err == ["virreq: asked for ('auto', None, 'balanced')"]
    assert virreq(f"{line} --device cpu --threads 3 --effort fast").err == ["virreq: asked for ('cpu', 3, 'fast')"]


def test_a_default_bundle_that_lost_its_manifest_is_named_with_the_remedy(virreq, monkeypatch):
    monkeypatch.setenv("VIRREQ_CACHE", "cache")
    default_folder().mkdir(parents=True)
    (default_folder() / "graph.onnx").touch()
    (error,) = virreq("decompose photos/a.jpg road").err
    assert f"{default_folder()} has no manifest.json: delete the folder" in error
    assert virreq("doctor").status == 1


def test_results_stay_apart(virreq, tiny):
    ran = virreq(f"{PARSE} photos photos/a.jpg --out results --json")
    names = ["a.jpg", "a.png", "sub/Café [1].JPG", "sub/a.jpg"]
    assert (ran.status, ran.err) == (0, [])
    assert set(files("results")) == {SUMMARY, *(name + end for name in names for end in (".json", ".virreq.png"))}
    for name, line in zip(names, lines(ran), strict=True):
        assert line["files"]["source"] == f"photos/{name}"
        assert line["root"] == json.loads(Path(line["files"]["tree"]).read_text())["root"]
        assert tree_file.restore(line["files"]["tree"], f"photos/{name}").photo

    assert virreq(f"{PARSE} photos/a.jpg photos/sub/a.jpg --no-picture").status == 0
    assert set(files("virreq-results")) == {SUMMARY, "a.jpg.json", "sub/a.jpg.json"}


@pytest.mark.parametrize("out", ["photos/sub", "photos/sub/results"])
def test_a_second_run_does_not_read_the_first_ones_output(virreq, tiny, out):
    before = files()
    first, second = virreq(f"{PARSE} photos/sub --out {out}"), virreq(f"{PARSE} photos/sub --out {out}")
    assert (first.status, second.status, first.out) == (0, 0, second.out)
    assert len(files()) == len(before) + 5
    assert files().items() >= before.items()


def test_a_bad_file_is_reported_and_the_rest_go_on(virreq, tiny):
    Path("photos/a.jpg").write_bytes(Path("photos/a.jpg").read_bytes()[:900])
    ran = virreq(f"{PARSE} photos --no-picture --json")
    assert ran.status == 1
    assert "photos/a.jpg is truncated" in ran.err[0]
    assert ran.err[1:] == ["virreq: 1 of 4 images failed"]
    assert ["error" in line for line in lines(ran)] == [True, False, False, False]
    assert len(files("virreq-results").keys() - {SUMMARY}) == 3


@pytest.mark.parametrize("edit", ["attach", "decompose", "text editor"])
def test_a_tree_that_a_person_edited_is_kept(virreq, tiny, tiny_recognizer, edit):
    line, path = f"{PARSE} photos/a.jpg --out photos", Path("photos/a.jpg.json")
    virreq(line)
    scene = tiny_recognizer.restore(path)
    if edit == "text editor":
        path.write_text(path.read_text().replace('"road"', '"street"'))
    else:
        scene.attach(scene.mask, "fog") if edit == "attach" else scene.decompose(["fog"])
        scene.save(path)
    before = files()
    ran = virreq(line)
    assert (ran.status, files()) == (0, before)
    assert "a person's work" in ran.err[0]


def test_other_files_in_a_results_place_are_not_overwritten(virreq, tiny):
    Path("photos/sub/a.jpg.json").write_text('{"title": "a.jpg"}')
    Path("photos/sub/Café [1].JPG.virreq.png").symlink_to("a.jpg")
    before = files()
    ran = virreq(f"{PARSE} photos/sub --out photos/sub")
    Path("photos/sub", SUMMARY).unlink()
    assert (ran.status, len(ran.err), files()) == (1, 3, before)


def test_requests_build_on_a_saved_tree(virreq, tiny):
    Path("labels.txt").write_text("\ufeff wheel,\r\n\r\nno\r\n", "utf-8")
    assert virreq("decompose photos/a.jpg car --no-others --out photos/1.json").status == 0
    assert virreq("probe photos/1.json 30,20 10 10 --node car --out photos/2.json").status == 0
    assert virreq("decompose photos/2.json --label-file labels.txt --node car --no-others --out 3").status == 0
    cars = tree_file.load("3/2.json").find("car")
    assert [car.prompt.include for car in cars] == [((30, 20),), ((10, 10),)]
    assert all(car.requests[0].labels == ("wheel", "no") and not car.others.any() for car in cars)


def test_a_request_without_out_only_prints(virreq, tiny):
    before = files()
    [line] = lines(virreq("probe photos/a.jpg 30,20 --label '[bold]car' --json"))
    assert [child["label"] for child in line["root"]["children"]] == ["[bold]car"]
    assert "└─ [bold]car (instance 1" in virreq("probe photos/a.jpg 30,20 --label '[bold]car'").out
    assert files() == before


def test_embedded_labels_need_no_text_graph(virreq, tiny_bundle):
    shutil.copytree(tiny_bundle, "bundle")
    line = "embed --things 'okapi[ossicone]' --bundle bundle --device cpu --json"
    assert [lines(virreq(line))[0]["added"] > 0 for _ in range(2)] == [True, False]
    manifest = json.loads(Path("bundle/manifest.json").read_text())
    for encoder in manifest["text_encoders"].values():
        Path("bundle", encoder["tokenizer"]).unlink()
    ran = virreq("decompose photos/a.jpg okapi --no-others --bundle bundle --device cpu")
    assert (ran.status, "okapi (region" in ran.out) == (0, True)
    assert virreq("decompose photos/a.jpg quagga --bundle bundle --device cpu").status == 1


@pytest.mark.filterwarnings("default")
def test_an_untrained_bundle_is_marked(virreq, tiny_bundle):
    ran = virreq(f"decompose photos/a.jpg road --no-others --bundle {tiny_bundle} --device cpu")
    assert "UNTRAINED" in ran.out
    assert ["UNTRAINED" in line for line in ran.err] == [True]


def test_an_unknown_device_stops_the_run(virreq, tiny_bundle):
    ran = virreq(f"{PARSE} photos --bundle {tiny_bundle} --device abacus")
    assert (ran.status, ran.out) == (1, "")
    assert "abacus" in ran.err[-1]


def test_doctor_checks_a_bundle(virreq, tiny_bundle):
    ran = virreq(f"doctor --bundle {tiny_bundle} --device cpu --json")
    [report] = lines(ran)
    assert (ran.status, report["problems"], report["device"], report["devices"]["cpu"]) == (0, [], "cpu", "ok")
    assert "UNTRAINED" in report["weights"]


def test_doctor_builds_nothing(virreq, monkeypatch):
    monkeypatch.setenv("VIRREQ_CACHE", "cache")
    ran = virreq("doctor")
    assert (ran.status, "none yet" in ran.out, list(Path().glob("cache/default*"))) == (0, True, [])


def rewrite(change):
    def damage(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return damage


def replace_graphs(content):
    def damage(folder):
        for path in folder.glob("*.onnx"):
            path.unlink()
            if content:
                path.write_bytes(content)

    return damage


def point_outside(manifest):
    manifest["files"]["../photos/a.jpg"] = ""
    next(iter(manifest["text_encoders"].values()))["embeddings"] = "../photos/a.jpg"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "not a bundle"),
        (lambda folder: (folder / "manifest.json").write_text('{"format_version": 1, "type1": {'), "damaged"),
        (rewrite(lambda manifest: manifest.pop("graphs")), "graphs: Field required"),
        (rewrite(lambda manifest: manifest.update(format_version=99)), "newer"),
        (rewrite(lambda manifest: manifest["type1"].update(family="os.path")), "model family 'os.path'"),
        (rewrite(point_outside), "outside its folder"),
        (replace_graphs(None), "is missing"),
        (replace_graphs(np.arange(99).tobytes()), "does not match its hash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_bundle_is_named(virreq, tiny_bundle, damage, cause):
    # Links spare the copying. Only the manifest is changed in place.
    shutil.copytree(tiny_bundle, "bundle", copy_function=lambda source, copy: Path(copy).hardlink_to(source))
    Path("bundle/manifest.json").unlink()
    shutil.copy(tiny_bundle / "manifest.json", "bundle")
    damage(Path("bundle"))
    for line in ("doctor", "decompose photos/a.jpg road", f"{PARSE} photos"):
        ran = virreq(f"{line} --bundle bundle --device cpu")
        errors = [error for error in ran.err if "warning" not in error]
        assert (ran.status, len(errors)) == (1, 1)
        assert cause in errors[0]
