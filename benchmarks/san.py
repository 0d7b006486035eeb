"""Exported SAN beside the same network in eager PyTorch fp32, on the CPU.

    python -m benchmarks.san [--bundle FOLDER] [--threads N]

FOLDER, if given, was made by `virreq export --random san+default`. The status is 1 if it is not twice as fast.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.client import virreq
from benchmarks.measuring import header, ms, row
from virreq_export.network_graphs import as_batch
from virreq_export.photos import parity_photos
from virreq_export.untrained import untrained
from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.arrays import Pixels
from virreq_training.san import San, SanConfig, soft_masks

SIZES = ((640, 640), (864, 640))  # as the network sees them, so that neither side resizes
MIN_RATIO = 2


@torch.inference_mode()
def eager_regions(network: San, pixels: Pixels, texts: Tensor) -> Tensor:
    """As in the SDK, labels are scored at stride 4. The authors upsample all 100 masks in full, which takes longer."""
    proposals = network(as_batch(torch.from_numpy(pixels)))
    shares = proposals.logits(texts)[0].softmax(1)[:, :-1]
    scores = torch.einsum("pl,phw->lhw", shares, soft_masks(proposals.masks[0]))
    return interpolate(scores[None], pixels.shape[:2], mode="bilinear").max(1).indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    warnings.filterwarnings("ignore", ".*UNTRAINED")

    missed = False
    with tempfile.TemporaryDirectory() as folder:
        if not options.bundle:
            virreq("export", "--random", "san+default", "--out", folder)
        recognizer = Recognizer.load(options.bundle or folder, device="cpu", threads=options.threads)
        network = untrained(SanConfig()).network
        labels = [concept.label for concept in Knowledge.load("cpp").concepts]
        texts = torch.from_numpy(recognizer.type1.texts.embed([label.wordings[0] for label in labels]))

        def regions(pixels: Pixels) -> object:
            return recognizer.open(pixels).decompose(labels, others=False)

        title = f"SAN, untrained: a Type-I request for {len(labels)} labels on {options.threads} CPU thread(s)"
        header(title, ["Image", "virreq (ms)", "PyTorch fp32 (ms)", "Ratio"])
        for size in SIZES:
            pixels = parity_photos()[0].resized(size)
            calls = partial(regions, pixels), partial(eager_regions, network, pixels, texts)
            # They take turns, so that a change in the machine's load meets both. The first turn warms up.
            turns = [[timeit.timeit(call, timer=clock, number=1) for call in calls] for _ in range(1 + options.repeats)]
            ours, eager = map(statistics.median, zip(*turns[1:], strict=True))
            row(f"{size[0]}x{size[1]}", ms(ours), ms(eager), f"{eager / ours:.1f}x")
            missed |= eager < MIN_RATIO * ours
    sys.exit(missed)


if __name__ == "__main__":
    main()
