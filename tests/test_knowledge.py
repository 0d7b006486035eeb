"""Knowledge bases and labels, as people and editors write them."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.refusals import ALIAS_BOMB
from virreq_sdk import InputError, Knowledge, Label
from virreq_sdk.knowledge import PRESETS, Concept, parse_labels, read_labels
from virreq_sdk.labels import checked_labels

SAMPLE = Path(__file__).with_name("samples") / "street.yaml"
TEXT = SAMPLE.read_text("utf-8")
WHEEL = Concept(Label("wheel"), True, (Concept(Label("rim")),))
STREET = (
    Concept(Label("car"), True, (WHEEL, Concept(Label("door"), True), Concept(Label("window")))),
    Concept(Label("sofa", ("couch",)), True),
    Concept(Label("road")),
    Concept(Label("café")),
)


@pytest.fixture
def load(tmp_path):
    def load(content, name="street.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Knowledge.load(tmp_path / name)

    return load


def names(concepts):
    return [concept.label.name for concept in concepts]


def test_the_stored_sample_opens():
    assert Knowledge.load(SAMPLE).concepts == STREET


@pytest.mark.parametrize(
    "things",
    [
        "car[wheel[rim], door*, window], sofa|couch",
        " car [ wheel [rim,] ,door * ,window ] ,,\r\n sofa | couch,\n",
        {"car": {"wheel": ["rim"], "door*": [], "window": None}, "sofa|couch": []},
        [{"car": [{"wheel": "rim"}, "door*", "window"]}, Label("sofa", ("couch",))],
        ["car[wheel[rim], door*, window]", "sofa|couch"],
    ],
)
def test_every_form_gives_the_same(things):
    knowledge = Knowledge(things, ["road", "café"])
    assert knowledge.concepts == STREET
    assert knowledge.version == Knowledge.load(SAMPLE).version != Knowledge(things, ["road"]).version


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \t\n\t\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        "# Streets\n---\n" + TEXT.rstrip(),
        "things: car[wheel[rim], door*,\n  window], sofa|couch\nstuff: road, café,\n",
        "things:\n- car: [wheel: [rim], door*, window,]\n- sofa|couch:\nstuff:\n- road,\n-\n- café\n",
        "things:\n- car[wheel[rim], door*, window]\n- sofa|couch\nstuff: |\n  road\n  café\n",
        json.dumps(yaml.safe_load(TEXT), indent="\t"),
        json.dumps(yaml.safe_load(TEXT), separators=(",", ":")),
    ],
    ids=range(12),
)
def test_files_as_editors_save_them(load, content):
    assert load(content).concepts == STREET


def test_labels_stay_the_text_that_was_typed(load):
    typed = ["no", "on", "3", "1.50", "007", "null", "T-Shirt", "traffic_light", "tv/monitor", "12:30", "🚗"]
    assert names(load("stuff:\n" + "".join(f"- {name}\n" for name in typed)).stuff) == typed
    assert names(load(json.dumps({"stuff": typed}), "a.json").stuff) == typed
    assert [label.name for label in parse_labels(", ".join(typed))] == typed
    assert Label("Traffic_Light", ("traffic light", "Signal")).wordings == ["traffic light", "signal"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_label_list_as_people_write_it(tmp_path, encoding):
    path = tmp_path / "labels.txt"
    path.write_text("# Streets\nno,\n\n 3 \n  \nT-Shirt, café,\n#1 fan\n", encoding, newline="\r\n")
    assert [label.name for label in read_labels(path)] == ["no", "3", "T-Shirt", "café", "#1 fan"]
    for text, fault in [("# Streets\ncar\n\nCar", "line 4: the label 'Car' is repeated"), ("car]", "line 1: ']'")]:
        path.write_text(text, encoding)
        with pytest.raises(InputError, match=rf"labels\.txt: {fault}"):
            read_labels(path)


def test_aliases_and_merges_share_parts(load):
    knowledge = load("things:\n  car: &body {wheel: [], door: []}\n  van: *body\n  bus: {<<: *body, step: []}\n")
    assert knowledge == Knowledge("car[wheel, door], van[wheel, door], bus[wheel, door, step]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected a mapping"),
        ("things: []", "is empty"),
        ("things:\n  car: []\n  Car: []\n", r"line 3: the label 'Car' is repeated \(as 'car'\)"),
        ("things: [car]\nstuff: [sky, car]\n", "line 2: the label 'car' is repeated"),
        ("things: [car]\nthings: [bus]\n", "line 2: the key 'things' is repeated"),
        ("things: [car]\nstuf: [sky]\n", "line 2: unknown key 'stuf'"),
        ("things: [car]\nstuff: [sky, '']\n", "line 2: a label is empty"),
        ("stuff:\n  road: [lane]\n", "line 2: 'road' is countable or has parts: move it"),
        ("things: [car]\nstuff: [sky, road\n", "line 2: "),
        ("things:\n\tcar: []\n", "line 2: "),
        ("stuff:\n  road\n  sky\n", "line 3: this continues the label above"),
        ("things:\n  - car\n    - wheel\n", "line 3: this continues the label above"),
        ("things:\n  - [car, bus]\n", "line 2: expected a label"),
        ("things: car[wheel\n", "line 1: a ']' is missing"),
        (TEXT.encode("cp1252"), "line 8 is not UTF-8"),
        (TEXT.replace("format_version: 1", "format_version: 2"), "version is '2', not 1: upgrade"),
        ("things: &loop {car: *loop}", "at most 16 levels"),
        (ALIAS_BOMB, "50000 labels"),
        ("things: " + "[" * 500, "at most 16 levels"),
        ("stuff: [" + ", ".join(f"a{n}" for n in range(5001)) + "]", "at most 5000 labels"),
        ("#" * 2_000_001, "too large"),
        (f"things:\n  a: &a {'x' * 9000}\n" + "  b: *a\n" * 300, "line 224: with its aliases written out"),
        ("things:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} {{k: *a{n}}}\n" for n in range(99)), "16 levels"),
    ],
    ids=range(23),
)
def test_a_mistake_is_reported_with_its_file_and_line(load, content, message):
    with pytest.raises(InputError, match=rf"street\.yaml.*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("things", "message"),
    [
        ("car]", "closes nothing, at character 4"),
        ("[wheel]", "needs a label"),
        ("car[wheel] dog", "comma is missing"),
        ("car\ndog\ncar", "line 3: the label 'car' is repeated"),
        ("car|", "empty"),
        ([3], "a label is text"),
        ({"car": 4}, "expected a list"),
        (["x" * 201], "longer than 200"),
        ("a|" * 101 + "a", "100 synonyms"),
        (["a\tb"], "control character"),
    ],
)
def test_bad_entries_are_refused(things, message):
    with pytest.raises(InputError, match=message):
        Knowledge(things)


def test_sixteen_levels_are_the_most(tmp_path):
    deepest = Knowledge("a[" * 15 + "a" + "]" * 15)
    deepest.save(tmp_path / "deep.yaml")
    assert len(list(Knowledge.load(tmp_path / "deep.yaml").levels())) == 16
    for deeper in ("a[" * 16 + "a" + "]" * 16, {"b": deepest.to_dict()["things"]}):
        with pytest.raises(InputError, match="16 levels"):
            Knowledge(deeper)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_load_by_name(preset):
    paths = dict(Knowledge.load(preset).levels())
    assert "license plate" in names(paths["car",])


def test_an_unknown_preset_is_answered_with_the_known_ones():
    with pytest.raises(InputError, match="ade20k, cpp"):
        Knowledge.load("cityscapes")


words = st.text("ab \\|*[],/:#'\"-é🚗", min_size=1, max_size=6).filter(str.strip)


@given(words, words, words, st.sampled_from(["yaml", "json"]))
def test_any_label_survives_saving(tmp_path_factory, name, synonym, part, suffix):
    knowledge = Knowledge({Label(name, (synonym,)): [Label(part)]})
    path = tmp_path_factory.getbasetemp() / f"saved.{suffix}"
    knowledge.save(path)
    assert Knowledge.load(path).things == (Concept(Label(name, (synonym,)), True, (Concept(Label(part)),)),)


@given(st.text("ab \n\\|*[],", max_size=20))
def test_any_inline_text_is_read_or_refused(text):
    try:
        knowledge = Knowledge(text)
    except InputError:
        return
    assert Knowledge(**knowledge.to_dict()) == knowledge


@given(st.integers(0, len(TEXT)), st.text("a \n\t:-[]{},&*!|>?'\"\\#\0<", max_size=5))
def test_any_slip_in_a_file_is_read_or_refused(tmp_path_factory, place, slip):
    path = tmp_path_factory.getbasetemp() / "slip.yaml"
    path.write_text(TEXT[:place] + slip + TEXT[place + 1 :], "utf-8")
    try:
        assert Knowledge.load(path).concepts
    except InputError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("labels", "message"),
    [("car", "is a list"), ([], "empty"), (["car", " "], "empty"), (["a_b", "A b"], "repeated"), ([None], "text")],
)
def test_bad_label_lists_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        checked_labels(labels)
