"""NVIDIA's trtexec on a bundle's graphs: its arguments, and its output."""

import os
import re
import shutil
import subprocess

from virreq_sdk.backends.gpu import PRECISION
from virreq_sdk.backends.graph_files import self_contained
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import DeviceError
from virreq_sdk.profiling import PERCENTILES, table
from virreq_sdk.progress import track

JETSON_FOLDER = "/usr/src/tensorrt/bin"
# The defaults flipped in 11. With these, both time a graph as the backend runs it: on the device, with no CUDA graph.
FLAGS = {10: ["--noDataTransfers", "--useSpinWait"], 11: ["--noCudaGraph"]}
NUMBER = r"(\d[\d.]*(?:e[-+]?\d+)?)"

Result = dict[str, str | float]


def find_trtexec() -> str | None:
    return shutil.which("trtexec", path=os.pathsep.join([*os.get_exec_path(), JETSON_FOLDER]))


def commands(bundle: Bundle, program: str = "trtexec", precision: str = PRECISION) -> dict[str, list[str]]:
    """For each graph, a command for TensorRT 10 and 11 alike that builds it, and times it at its usual shapes."""
    found = {}
    for name, graph in bundle.manifest.graphs.items():
        dynamic = {key: shapes for key, shapes in graph.inputs.items() if shapes.min != shapes.max}
        ranges = [
            f"--{flag}=" + ",".join(f"{key}:{_sides(getattr(shapes, field))}" for key, shapes in dynamic.items())
            for flag, field in (("minShapes", "min"), ("optShapes", "usual"), ("maxShapes", "max"))
            if dynamic  # a graph of fixed shapes is refused with any
        ]
        percentiles = f"--percentile={','.join(map(str, PERCENTILES))}"
        model = self_contained(bundle, name, precision)
        found[name] = [program, f"--onnx={model}", "--stronglyTyped", *ranges, percentiles]
    return found


def run_all(bundle: Bundle, program: str, precision: str = PRECISION) -> dict[str, Result]:
    """Each graph's times on the GPU, or its "error". One that fails does not stop the rest."""
    banner = re.search(r"\[TensorRT v(\d\d)\d{4}\]", _output([program, "--help"]))
    if not banner:
        raise DeviceError(f"{program} is not the trtexec of TensorRT 10 or later, or does not start: run it to see")
    flags = FLAGS[min(int(banner[1]), max(FLAGS))]
    jobs = commands(bundle, program, precision).items()
    return {name: read_log(_output([*command, *flags])) for name, command in track(jobs, "trtexec", len(jobs))}


def read_log(log: str) -> Result:
    # Labels are anchored at the line's prefix, since "Total GPU Compute Time" contains another.
    rate = re.search(rf"\[I\] Throughput: {NUMBER} qps", log)
    line = re.search(r"\[I\] GPU Compute Time: (.*)", log)
    times = dict(re.findall(rf"percentile\((\d+)%\) = {NUMBER} ms", line[1])) if line else {}
    if "&&&& PASSED" in log and rate and times.keys() >= set(map(str, PERCENTILES)):
        return {"runs_per_s": float(rate[1]), **{f"p{rank}_ms": float(times[str(rank)]) for rank in PERCENTILES}}
    cause = re.search(r"\[E\] (.*)", log)
    return {"error": cause[1].strip() if cause else "trtexec stopped without a summary"}


def result_table(results: dict[str, Result]) -> str:
    keys = [*(f"p{rank}_ms" for rank in PERCENTILES), "runs_per_s"]
    rows = ([name, *(f"{row[key]:.3f}" if key in row else "failed" for key in keys)] for name, row in results.items())
    return table(["graph", *(f"p{rank} (ms)" for rank in PERCENTILES), "runs/s"], rows)


def _sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _output(command: list[str]) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace").stdout
