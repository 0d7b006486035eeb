"""The whole hardware check and benchmark, on whatever GPU stack is installed. It downloads nothing.

python benchmarks/gpu_check.py [--out gpu-report.md] [--bundle FOLDER] [--gpu N]
"""

import argparse
import dataclasses
import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # a checkout serves without being installed

from benchmarks.synthetic import SyntheticScene, synthetic_scene
from virreq_sdk import DeviceError, Recognizer, demo, trtexec
from virreq_sdk.arrays import Pixels
from virreq_sdk.backends.diagnosis import device_report
from virreq_sdk.backends.tensorrt import sample
from virreq_sdk.bundle import MANIFEST, Bundle
from virreq_sdk.cuda.device import Gpu
from virreq_sdk.cuda.opening import open_gpu
from virreq_sdk.cuda.partition import partition
from virreq_sdk.cuda.probe_loop import CudaProbeLoop
from virreq_sdk.cuda.self_check import loop_faults, partition_faults, random_case, same_masks
from virreq_sdk.default_bundle import default_folder
from virreq_sdk.files import write_file
from virreq_sdk.geometry import Box, Size
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.partition import OTHERS, Scores
from virreq_sdk.probe_loop import Heads, NumpyProbeLoop, Probes
from virreq_sdk.profiling import profile_frames, stage_table, table

CLICK, GRID = "one probe to its mask", "the stride-16 grid to final instances"
H100_MICROSECONDS = {CLICK: 60, GRID: 1000}
SPEED_UPS = {"eager PyTorch": 10, "torch.compile": 2}
THREADS = 4
RANDOM_CASES = 8
SAME_PIXELS = 0.97  # the share on which a GPU in fp16 must name the same region as the CPU in fp32

# The GPU is opened in a thread that then ends, and a tensor is still alive at exit.
EXIT_TRIAL = """
import sys, concurrent.futures, numpy
from virreq_sdk.cuda.opening import open_gpu
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    gpu = thread.submit(open_gpu, int(sys.argv[1])).result()
    tensor = thread.submit(gpu.tensor, numpy.ones(9)).result()
assert numpy.asarray(tensor).sum() == 9
"""


class Report:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.failures = 0

    def say(self, text: str) -> None:
        self.parts.append(text)
        print(text, end="\n\n", flush=True)

    def check(self, claim: str, holds: bool) -> None:
        self.failures += not holds
        self.say(f"- {'PASS' if holds else '**FAIL**'}: {claim}")

    def section(self, title: str, run: Callable[["Report"], None]) -> None:
        """A crash is a finding, and the other sections still run."""
        self.say(f"## {title}")
        try:
            run(self)
        except Exception:
            self.check(f"the section ran to its end\n\n```\n{traceback.format_exc()}```", holds=False)


def cuda_torch() -> Any:
    """torch, if it is installed and sees a GPU."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def kernel_loop(gpu: Gpu, heads: Heads) -> CudaProbeLoop:
    """Fed from PyTorch's tensors where there are any, which shows that the two share the GPU."""
    if torch := cuda_torch():
        arrays = {name: value for name, value in vars(heads).items() if getattr(value, "dtype", None) == np.float32}
        tensors = {name: torch.as_tensor(array, device=f"cuda:{gpu.index}") for name, array in arrays.items()}
        heads = dataclasses.replace(heads, **tensors)
    return CudaProbeLoop(gpu, heads)


def type1_case(image: Box, seed: int = 0) -> tuple[Scores, Mask]:
    """19 labels and "others" at stride 4, in patches of 64 pixels."""
    coarse = np.random.default_rng(seed).standard_normal((20, image.height // 64, image.width // 64), np.float32)
    return Scores(coarse.repeat(16, axis=1).repeat(16, axis=2), (OTHERS, *range(19)), image), Mask.full(image)


def check_kernels(gpu: Gpu, scene: SyntheticScene, report: Report) -> None:
    def random_faults(seed: int) -> list[str]:
        random = np.random.default_rng(seed)
        size, image = ((int(width), int(height)) for width, height in random.integers(1, 300, (2, 2)))
        heads, queries, probes = random_case(random, size, image, channels=256, queries=3, probes=30)
        faults = loop_faults(kernel_loop(gpu, heads), NumpyProbeLoop(heads), queries, probes)
        return faults + partition_faults(gpu, *type1_case(Box(0, 0, 64 + size[0], 64 + size[1]), seed))

    loop, reference = kernel_loop(gpu, scene.heads), NumpyProbeLoop(scene.heads)

    def scene_faults(_: object = None) -> list[str]:
        faults = loop_faults(loop, reference, scene.queries, scene.grid())
        return faults + partition_faults(gpu, *type1_case(Box(0, 0, *scene.heads.image)))

    report.say(f"The heads come from {'PyTorch tensors on the GPU' if cuda_torch() else 'NumPy arrays'}.")
    faults = {"on the synthetic scene": scene_faults()}
    faults[f"on {RANDOM_CASES} random cases"] = [fault for seed in range(RANDOM_CASES) for fault in random_faults(seed)]
    with ThreadPoolExecutor(THREADS) as threads:
        runs = [*threads.map(scene_faults, range(THREADS)), *threads.map(random_faults, range(RANDOM_CASES))]
    faults[f"from {THREADS} threads"] = [fault for run in runs for fault in run]
    for where, found in faults.items():
        report.check(f"the kernels agree with NumPy {where}" + f" (not in {', '.join(found)})" * bool(found), not found)


def check_exit(gpu: Gpu, report: Report) -> None:
    command = [sys.executable, "-c", EXIT_TRIAL, str(gpu.index)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    claim = f"a process that used the GPU from a thread ends in silence (status {ended.returncode})"
    report.check(claim + f"\n\n```\n{ended.stderr}```" * bool(ended.stderr), not (ended.returncode or ended.stderr))


def microseconds(run: Callable[[], object], repeats: int) -> float:
    """The median on the host's clock. `run` returns when the GPU has finished."""
    times = []
    for _ in range(repeats + repeats // 4 + 1):  # the first ones warm up
        start = time.perf_counter()
        run()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[-repeats:])


def time_kernels(gpu: Gpu, scene: SyntheticScene, repeats: int, report: Report) -> None:
    loop, queries = kernel_loop(gpu, scene.heads), scene.queries
    probes = {CLICK: Probes(scene.clicks.points[:1], scene.clicks.queries[:1]), GRID: scene.grid()}
    with gpu.work() as work:
        resident = {task: loop.upload(work, queries, asked) for task, asked in probes.items()}

    def on_device(task: str) -> None:
        with gpu.work() as work:
            loop.launch_masks(work, (loop.launch_pick if task == CLICK else loop.launch_discover)(work, resident[task]))

    def to_host(task: str) -> list[Mask]:
        return loop.masks((loop.pick if task == CLICK else loop.discover)(queries, probes[task]).cells)

    times = {
        name: {task: microseconds(partial(run, task), repeats) for task in probes}
        for name, run in {"kernels": on_device, "kernels, from the host and back": to_host}.items()
    }
    (width, height), count = scene.heads.size, len(probes[GRID].points)
    report.say(
        f"{width}x{height}, {len(to_host(GRID))} instances, {count} probes in the grid. Median microseconds from the "
        "call until the GPU has finished. Probes and masks stay on the device, unless the row says otherwise."
    )
    type1 = microseconds(partial(partition, gpu, *type1_case(Box(0, 0, width, height))), repeats)
    report.say(f"The Type-I step with 20 maps at stride 4, from the host and back: {type1:.0f} microseconds.")
    try:
        if cuda_torch():
            expected = {task: to_host(task) for task in probes}
            for rival in SPEED_UPS:
                times[rival] = time_rival(rival, f"cuda:{gpu.index}", scene, probes, expected, repeats)
    finally:
        rows = ([name, *(f"{value:.0f}" for value in row.values())] for name, row in times.items())
        report.say(table(["", *probes], rows))
        judge_times(gpu.name, times, report)


def time_rival(
    rival: str, device: str, scene: SyntheticScene, probes: dict[str, Probes], expected: dict[str, Any], repeats: int
) -> dict[str, float]:
    """torch.compile gets the better of its default mode and CUDA graphs."""
    import torch

    from benchmarks.torch_probe_loop import TorchProbeLoop

    def finished(run: Callable[..., Any], *arguments: object) -> Any:
        masks = run(*arguments)
        torch.cuda.synchronize(device)
        return masks

    compilers = [partial(torch.compile, mode=mode, dynamic=False) for mode in ("default", "reduce-overhead")]
    best = dict.fromkeys(probes, float("inf"))
    for wrap in compilers if rival == "torch.compile" else [lambda function: function]:
        loop = TorchProbeLoop(scene.heads, scene.queries, device, wrap)
        for task, asked in probes.items():
            tensors = (torch.as_tensor(array, device=device) for array in asked)
            run = partial(finished, loop.click if task == CLICK else loop.discover, *tensors)
            with torch.no_grad():
                found = [Mask.of(pixels) for pixels in run().cpu().numpy()]
                best[task] = min(best[task], microseconds(run, repeats))
            if not same_masks(*(sorted(masks, key=lambda mask: mask.box) for masks in (found, expected[task]))):
                raise AssertionError(f"{rival} finds other masks than the kernels do for {task}")
    return best


def judge_times(gpu_name: str, times: dict[str, dict[str, float]], report: Report) -> None:
    if not ("H100" in gpu_name or "H200" in gpu_name):
        report.say("The targets are for an H100, so these times are not judged.")
        return
    for task, limit in H100_MICROSECONDS.items():
        own = times["kernels"][task]
        report.check(f"{task} takes at most {limit} microseconds ({own:.0f})", own <= limit)
        for rival, least in SPEED_UPS.items():
            if rival in times:
                gain = times[rival][task] / own
                report.check(f"{task} is at least {least} times as fast as {rival} ({gain:.1f})", gain >= least)
            else:
                report.say(f"- NOT RUN: {task} beside {rival}")


def frame(size: Size = (512, 512)) -> Pixels:
    """The demo's photograph, or noise where it is not installed."""
    if importlib.util.find_spec("skimage"):
        return Photo.open(demo.installed_photo(demo.PHOTO)).resized(size)
    return sample((size[1], size[0], 3), np.dtype(np.uint8))


def check_backend(device: str, folder: Path, frames: int, report: Report) -> None:
    recognizer, image = Recognizer.load(folder, device), frame()

    def labelled(some: Recognizer) -> Any:
        with some.parse(image, demo.KNOWLEDGE) as scene:
            return np.array(["", *(child.label for child in scene.children)])[scene.label_map()]

    serial = labelled(recognizer)
    with ThreadPoolExecutor(THREADS) as threads:
        alike = all((found == serial).mean() > 0.999 for found in threads.map(labelled, [recognizer] * 2 * THREADS))
    report.check(f"{THREADS} threads get the regions that one gets", alike)
    if importlib.util.find_spec("onnxruntime"):
        from virreq_sdk.backends.cpu import CpuBackend

        share = (labelled(Recognizer(CpuBackend(recognizer.bundle, precision="fp32"))) == serial).mean()
        report.check(f"the regions are those of the CPU in fp32 ({share:.1%} of pixels)", share >= SAME_PIXELS)
    report.say(stage_table(profile_frames(recognizer, image, demo.KNOWLEDGE, frames).stages()))


def check_trtexec(program: str, folder: Path, report: Report) -> None:
    results = trtexec.run_all(Bundle(folder), program)
    report.say(trtexec.result_table(results))
    errors = [f"{name}: {result['error']}" for name, result in results.items() if "error" in result]
    report.check("trtexec runs every graph" + f" ({'; '.join(errors)})" * bool(errors), not errors)


def run_checks(gpu: Gpu, scene: SyntheticScene, bundle: Path, repeats: int) -> Report:
    report, devices = Report(), device_report()
    report.say(f"# GPU check\n\n{gpu.name} ({gpu.architecture}), {platform.platform()}, {os.cpu_count()} CPU cores")
    report.say("\n".join(f"- {device}: {verdict}" for device, verdict in devices.items()))
    report.section("Kernels", partial(check_kernels, gpu, scene))
    report.section("Exit", partial(check_exit, gpu))
    report.section("Speed", partial(time_kernels, gpu, scene, repeats))

    lacking = None if (bundle / MANIFEST).is_file() else f"there is no bundle at {bundle}: name one with --bundle"
    for device in ("cuda", "tensorrt"):
        if cause := (devices[device] if devices[device] != "ok" else lacking):
            report.say(f"## The {device} backend\n\nNOT RUN: {cause}")
        else:
            check = partial(check_backend, f"{device}:{gpu.index}", bundle, max(1, repeats // 10))
            report.section(f"The {device} backend", check)
    program = trtexec.find_trtexec()
    if lacking or not program:
        report.say(f"## trtexec\n\nNOT RUN: {lacking if program else 'it is not installed'}")
    else:
        report.section("trtexec", partial(check_trtexec, program, bundle))
    report.say(f"Failed checks: {report.failures}")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--bundle", type=Path, default=default_folder(), help="default: the default one, if built")
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=200)
    arguments = parser.parse_args()
    try:
        gpu = open_gpu(arguments.gpu)
    except DeviceError as error:
        sys.exit(f"gpu_check: {error}")
    report = run_checks(gpu, synthetic_scene(), arguments.bundle, arguments.repeats)
    write_file(arguments.out, "\n\n".join(report.parts).encode() + b"\n")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
