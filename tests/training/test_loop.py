"""Runs that are shared between processes, killed, resumed, or given bad input."""

import json
import os
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

from tests.labelled import save_trees, tree
from tests.training.playground import CONDINST, SEGFORMER, save_config
from virreq_sdk import Knowledge
from virreq_sdk.cli import run
from virreq_training.checkpoint import Checkpoint, build_network
from virreq_training.data import open_material
from virreq_training.learner import Learner
from virreq_training.loop import CHECKPOINT, STATE, task_of
from virreq_training.recipe import PRESETS, Recipe

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
BOTH = pytest.mark.parametrize("network", [SEGFORMER, CONDINST], ids=["segformer", "condinst"])


@pytest.fixture(autouse=True)
def one_thread():
    """As in the subprocesses: the order of a sum depends on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def command(playground_folder, tmp_path):
    def arguments(out, *options, network=SEGFORMER, **settings):
        config = save_config(tmp_path / "config.yaml", network, **{"held_back": 0, **settings})
        return [
            "train",
            str(config),
            f"--data={playground_folder}",
            f"--out={tmp_path / out}",
            "--device=cpu",
            *options,
        ]

    return arguments


def weights(folder):
    return safetensors.torch.load_file(folder / CHECKPOINT)


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


@BOTH
def test_two_processes_take_the_same_steps_as_one(command, network, playground_folder, tmp_path):
    # SGD, since Adam would hide a gradient's wrong scale.
    optimiser = {"kind": "sgd", "rate": 0.01, "head_factor": 1, "warm_up": 0}
    settings = {"steps": 2, "optimiser": optimiser, "frozen_norms": "all", "dropout": False, "held_back": 0.1}
    settings |= {"network": network, "regions": {"balance": 0.5}}
    assert run(command("one", **settings)) == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "virreq_sdk.cli"]
    done = subprocess.run(
        [*torchrun, *command("two", "--json", **settings)], env=ONE_THREAD, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["validation"]  # torch 2.9's Gloo prints there too

    recipe = Recipe.load(tmp_path / "config.yaml")
    start = flat(Learner(recipe, task_of(recipe, open_material(recipe, playground_folder))).network.state_dict())
    one, two = (flat(weights(tmp_path / name)) - start for name in ("one", "two"))
    assert (one - two).norm() < 1e-3 * one.norm()


def test_a_killed_run_ends_like_an_unbroken_one(command, tmp_path):
    settings = {"steps": 40, "save_every": 3, "precision": "bf16", "batch": 2}
    assert run(command("unbroken", **settings)) == 0
    arguments = [sys.executable, "-m", "virreq_sdk.cli", *command("killed", **settings)]
    with subprocess.Popen(arguments, env=ONE_THREAD) as process:
        while not (tmp_path / "killed" / CHECKPOINT).exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    Checkpoint.load(tmp_path / "killed" / CHECKPOINT)
    unbroken = flat(weights(tmp_path / "unbroken"))
    assert not torch.equal(flat(weights(tmp_path / "killed")), unbroken)

    # Neither workers, the cache nor validation may change what is learnt.
    assert run(command("killed", "--resume", **settings, workers=1, cache_mb=0)) == 0
    assert torch.equal(flat(weights(tmp_path / "killed")), unbroken)


@BOTH
def test_validation_leaves_the_training_as_it_was(command, network, tmp_path):
    for name, every in (("plain", None), ("validated", 2)):
        assert run(command(name, network=network, held_back=0.05, validate_every=every)) == 0
    assert torch.equal(flat(weights(tmp_path / "plain")), flat(weights(tmp_path / "validated")))


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(command, tmp_path, capsys):
    assert run(command("run")) == 0
    before = [(tmp_path / "run" / name).read_bytes() for name in (CHECKPOINT, STATE)]
    capsys.readouterr()
    assert run(command("run", "--resume", "--set=optimiser.rate=1e37", steps=20)) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "loss is nan at step" in message and "kept as of step 6" in message
    assert [(tmp_path / "run" / name).read_bytes() for name in (CHECKPOINT, STATE)] == before
    assert run(command("run", "--resume", steps=8)) == 0


def test_frozen_layers_stay_as_a_checkpoint_had_them(command, tmp_path):
    assert run(command("first")) == 0
    start = {"weights": str(tmp_path / "first" / CHECKPOINT), "layout": "checkpoint"}
    assert run(command("second", start=start, frozen=["layer1"], frozen_norms="encoder", seed=1)) == 0
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    changed = {name for name in first if not torch.equal(first[name], second[name])}
    assert {"encoder.body.layer2.0.conv1.weight", "decoder.norm.running_mean"} <= changed
    assert not [name for name in changed if name.startswith("encoder.") and ("layer1" in name or ".bn" in name)]


def test_a_run_is_never_overwritten(command, tmp_path, capsys):
    assert run(command("run")) == 0
    before = (tmp_path / "run" / CHECKPOINT).read_bytes()
    assert run(command("run")) == 1
    assert run(command("run", "--resume", network=CONDINST)) == 1
    (tmp_path / "run" / STATE).write_bytes(b"cut short")
    assert run(command("run", "--resume")) == 1
    (tmp_path / "run" / STATE).unlink()
    assert run(command("run", "--resume")) == 1
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("virreq:")]
    for error, cause in zip(errors, ["--resume", "another network", "damaged", "without a state"], strict=True):
        assert cause in error
    assert (tmp_path / "run" / CHECKPOINT).read_bytes() == before


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--set=learning_rate=1", "learning_rate: unknown key"),
        ("--set=network.depth=3", "depth: unknown key"),
        ("--set=optimiser.rate=.nan", "optimiser.rate"),
        ("--set=augmentation.crop=[100, 100]", "multiple of 32"),
        ("--set=steps=", "give steps or minutes"),
        ("--set=steps", "KEY=VALUE"),
        ("--set=frozen=[layer9]", "no module 'layer9'"),
        ("--set=network.adapter={}", "an adapter goes on a trained network"),
        ("--set=data=[{without: [bal]}]", "no label 'bal'"),
        ("--set=data=[{}, {shots: 2}]", "no label that those before it lack"),
        ("--set=start={weights: x, layout: san}", "a segformer network cannot start from"),
        ("--set=knowledge=other.yaml", "no training image has a mask"),
        ("--set=precision=fp16", "needs a GPU"),
        ("--set=data=[{path: blank}]", "leave out --data"),
        ("--data=empty", "empty"),
        ("--data=blank", "no training image has a mask"),
        ("--device=cuda:99", "no GPU for cuda:99"),
    ],
)
def test_bad_input_stops_with_its_cause(command, tmp_path, monkeypatch, capsys, option, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    save_trees(tmp_path / "blank", [tree(), tree()])
    Knowledge(stuff="lava").save("other.yaml")
    assert run(command("run", option)) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_config_extends_another_as_editors_save_it(tmp_path):
    text = "extends: cpp-segformer-b5\r\noptimiser:\r\n  rate: 1e-4\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    recipe = Recipe.load(tmp_path / "mine.yaml", ["data.0.keep=[1, 0.15]"])
    assert (recipe.network.encoder, recipe.optimiser.rate, recipe.optimiser.head_factor) == ("mit_b5", 1e-4, 10)
    assert (recipe.data[0].split, recipe.data[0].keep) == ("train", (1, 0.15))
    for text, cause in (("extends: mine.yaml", "extends itself"), ("format_version: 2", "upgrade"), ("[", "not YAML")):
        (tmp_path / "mine.yaml").write_text(text)
        with pytest.raises(ValueError, match=cause):
            Recipe.load(tmp_path / "mine.yaml")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_describes_a_network(preset):
    recipe = Recipe.load(preset)
    with torch.device("meta"):
        modules = dict(build_network(recipe.network).named_modules())
    assert {f"encoder.body.{name}" for name in recipe.frozen} <= set(modules)


@pytest.mark.parametrize("preset", ["cpp-segformer-b0", "ade20k-segformer-b0", "cpp-condinst-r50"])
def test_the_papers_recipes_take_steps(preset, playground_folder, tmp_path):
    changes = ["start=", "knowledge=", "data=[{}]", "validation=[]", "held_back=0", "steps=2", "batch=2", "workers=0"]
    changes += ["augmentation.crop=[96, 96]", "network.sizing.short_side=96", "optimiser.rate=1e-5"]
    arguments = [preset, f"--data={playground_folder}", f"--out={tmp_path}", *(f"--set={each}" for each in changes)]
    assert run(["train", *arguments]) == 0
    assert Checkpoint.load(tmp_path / CHECKPOINT).network.config.encoder == Recipe.load(preset).network.encoder


def test_the_papers_schedules():
    adam, sgd = (Recipe.load(name).optimiser for name in ("cpp-segformer-b0", "cpp-condinst-r50"))
    steps = 749, 1499, 80_000
    assert [adam.factor(n / 160_000, 1 / 160_000) for n in steps] == pytest.approx([0.5, 1, 0.5], abs=0.01)
    steps = 499, 17_999, 18_000
    assert [sgd.factor(n / 24_000, 1 / 24_000) for n in steps] == pytest.approx([0.5, 1, 0.1], abs=0.001)
