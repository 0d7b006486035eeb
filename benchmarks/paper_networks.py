"""The paper's networks in the SDK beside the same networks in eager PyTorch fp32, on the CPU.

    python -m benchmarks.paper_networks [--bundle FOLDER] [--threads N]

FOLDER, if given, was made by `virreq export --random` with the same networks. The status is 1 if a floor is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.synthetic import synthetic_scene
from benchmarks.torch_probe_loop import TorchProbeLoop
from virreq_export.checkpoints import checkpoint_source
from virreq_export.network_graphs import as_batch
from virreq_export.photos import parity_photos
from virreq_export.untrained import named_config, untrained
from virreq_export.writer import write_bundle
from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.geometry import Size
from virreq_sdk.images import Photo
from virreq_sdk.probe_loop import Probes
from virreq_training.condinst import CondInst
from virreq_training.segformer import SegFormer

SIZES = ((512, 512), (2048, 1024))
MIN_RATIO = 2
MAX_CLICK_MS = 10


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    eager: Callable[[], object]
    repeats: int


def eager_regions(network: SegFormer, image: Tensor, embeddings: Tensor) -> Tensor:
    """Windows' logits are averaged at the features' stride, and upsampled once."""
    config, size = network.config, (image.shape[3], image.shape[2])
    assert config.windows
    total = torch.zeros(1, 1 + len(embeddings), size[1] // config.stride, size[0] // config.stride)
    count = torch.zeros(total.shape[2:])
    for box in config.windows.over(size):
        cells = tuple(slice(side.start // config.stride, side.stop // config.stride) for side in box.slices())
        total[(..., *cells)] += network(image[(..., *box.slices())], embeddings)
        count[cells] += 1
    return interpolate(total / count, size=image.shape[2:], mode="bilinear").max(1).indices


def cases(recognizer: Recognizer, type1: SegFormer, type2: CondInst, size: Size) -> Iterator[Case]:
    pixels = parity_photos()[0].resized(size)
    image = as_batch(torch.from_numpy(pixels)).contiguous()
    labels = [concept.label for concept in Knowledge.load("cpp").concepts]
    embeddings = torch.from_numpy(recognizer.type1.texts.embed([label.wordings[0] for label in labels]))
    yield Case(
        f"Type-I request, {len(labels)} labels",
        lambda: recognizer.open(pixels).decompose(labels),
        lambda: eager_regions(type1, image, embeddings),
        3,
    )

    synthetic = synthetic_scene(size, instances=100, channels=type2.config.width)
    loop = recognizer.backend.probe_loop(synthetic.heads)
    eager = TorchProbeLoop(synthetic.heads, synthetic.queries, "cpu")
    click = [torch.from_numpy(values[:1]) for values in synthetic.clicks]
    scene = recognizer.open(pixels)

    def eager_click() -> object:
        type2.queries(embeddings[:1])
        return eager.click(*click)

    yield Case("Click on an open scene", lambda: scene.probe((size[0] // 2, size[1] // 2), "car"), eager_click, 50)

    def loop_click() -> object:
        return loop.masks(loop.pick(synthetic.queries, Probes(*(values[:1] for values in synthetic.clicks))).cells)

    yield Case("Click, the loop alone", loop_click, lambda: eager.click(*click), 50)

    def instances() -> object:
        return loop.masks(loop.discover(synthetic.queries, synthetic.grid()).cells)

    def eager_instances() -> Tensor:
        return eager.discover(*map(torch.from_numpy, synthetic.grid()))

    assert len(loop.discover(synthetic.queries, synthetic.grid()).cells) == len(eager_instances())
    yield Case("Non-probing loop, 100 instances", instances, eager_instances, 3)
    yield Case(
        "Non-probing inference: network and loop",
        lambda: (recognizer.type2.encode(Photo.open(pixels)), instances()),
        lambda: (type2(image), eager_instances()),
        3,
    )


def milliseconds(run: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    """The median, which leaves out the first run's loading."""
    times = []
    for _ in range(repeats):
        start = clock()
        run()
        times.append(clock() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--networks", default="segformer-b0+condinst-r50")
    parser.add_argument("--bundle")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    first, second = map(untrained, map(named_config, options.networks.split("+"), ("segformer", "condinst")))
    assert isinstance(first.network, SegFormer) and isinstance(second.network, CondInst)
    warnings.filterwarnings("ignore", ".*UNTRAINED")

    missed = False
    with tempfile.TemporaryDirectory() as folder:
        if not options.bundle:
            write_bundle(folder, lambda: checkpoint_source(first), lambda: checkpoint_source(second))
        recognizer = Recognizer.load(options.bundle or folder, device="cpu", threads=options.threads)
        print(f"{options.networks}, untrained, on {options.threads} CPU thread(s)\n")
        print("| Request | Image | virreq (ms) | PyTorch fp32 (ms) | Ratio |\n|---|---|--:|--:|--:|")
        with torch.inference_mode():
            for size in SIZES:
                for case in cases(recognizer, first.network, second.network, size):
                    ours, eager = (milliseconds(run, case.repeats, clock) for run in (case.ours, case.eager))
                    print(f"| {case.name} | {size[0]}x{size[1]} | {ours:.2f} | {eager:.2f} | {eager / ours:.1f}x |")
                    missed |= eager < MIN_RATIO * ours or (case.name.startswith("Click") and ours >= MAX_CLICK_MS)
    sys.exit(missed)


if __name__ == "__main__":
    main()
