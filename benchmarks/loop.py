"""CondInst's probe loop beside the same loop in batched PyTorch, on synthetic heads that hold known instances."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.bench import Bench
from benchmarks.measuring import header, median_seconds, ms, row
from benchmarks.synthetic import synthetic_scene
from benchmarks.torch_probe_loop import TorchProbeLoop
from virreq_sdk.geometry import Size
from virreq_sdk.probe_loop import NumpyProbeLoop, Probes

SIZES = ((512, 512), (2048, 1024))
INSTANCES, CLICKS = 100, 50
MIN_RATIO = 2

Case = tuple[Callable[[], object], Callable[[], object], int]  # virreq's way, PyTorch's, and how often each is timed


def cases(size: Size, repeats: int) -> dict[str, Case]:
    scene = synthetic_scene(size, INSTANCES)
    ours, eager = NumpyProbeLoop(scene.heads), TorchProbeLoop(scene.heads, scene.queries, "cpu")
    click = Probes(*(values[:1] for values in scene.clicks))

    def discover() -> int:
        return len(ours.masks(ours.discover(scene.queries, scene.grid()).cells))

    def eager_discover() -> int:
        return len(eager.discover(*map(torch.from_numpy, scene.grid())))

    assert discover() == eager_discover()
    eager_click = partial(eager.click, *map(torch.from_numpy, click))
    return {
        "A click": (lambda: ours.masks(ours.pick(scene.queries, click).cells), eager_click, CLICKS),
        f"Non-probing, {INSTANCES} instances": (discover, eager_discover, repeats),
    }


@torch.inference_mode()
def loop(bench: Bench) -> None:
    if bench.threads:
        torch.set_num_threads(bench.threads)
    header("The probe loop", ["In ms", "virreq", "PyTorch fp32", "Ratio"])
    for width, height in SIZES:
        for name, (*ways, repeats) in cases((width, height), bench.repeats).items():
            (ours, eager), title = (median_seconds(way, repeats) for way in ways), f"{name}, at {width}x{height}"
            row(title, ms(ours), ms(eager), f"{eager / ours:.1f}")
            bench.check(eager >= MIN_RATIO * ours, f"the probe loop is twice as fast as PyTorch's at {title!r}")
