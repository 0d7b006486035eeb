"""Times virreq on the CPU beside the stock routes, and prints Markdown as it goes. docs/benchmarks.md has the method.

The status is 1 if a bound is missed.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.bench import NETWORKS, PEERS, ROUTES, Bench
from benchmarks.measuring import seconds
from virreq_sdk.errors import VirreqError
from virreq_sdk.images import SUFFIXES

Section = Callable[[Bench], None]
QUIET = "ignore:the bundle"  # every process would warn that it is untrained, which the tables' titles say


def function(module: str, name: str) -> Section:
    """Imported only if it is run, since some need torch."""
    return lambda bench: getattr(importlib.import_module(f"benchmarks.{module}"), name)(bench)


def script(module: str, *arguments: str) -> Section:
    """A benchmark that is a command of its own."""

    def run(bench: Bench) -> None:
        print(f"\n## `python -m benchmarks.{module}`\n", flush=True)
        status = subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode
        bench.check(status == 0, f"benchmarks.{module} succeeds")

    return run


USUAL = {
    "default": function("features", "default"),
    "paper": function("features", "paper"),
    "graphs": function("graphs", "graphs"),
    "scaling": function("scaling", "scaling"),
    "efforts": function("efforts", "efforts"),
    "loop": function("loop", "loop"),
}
SECTIONS = USUAL | {  # these run only if they are named
    "export": function("exporting", "export"),
    "san": script("san"),
    "batch": script("batch"),
    "metrics": script("metrics"),
    "service": script("service"),
    "soak": script("soak"),
}


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _photos(folder: str) -> list[Path]:
    if photos := sorted(path for path in Path(folder).glob("*") if path.suffix.lower() in SUFFIXES):
        return photos
    raise argparse.ArgumentTypeError(f"{folder} is not a folder with images")


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        default=[*USUAL],
        help=f"of {', '.join(SECTIONS)}; or all. Default: the first {len(USUAL)}",
    )
    add("--contenders", nargs="+", choices=[*ROUTES, *PEERS], help="default: all")
    add("--photos", type=_photos, metavar="FOLDER", help="default: scikit-image's photographs")
    add("--repeats", type=_positive, metavar="N", help=f"photographs in a median; default: {Bench.repeats}")
    add("--examples", type=_positive, metavar="N", help=f"images to teach, evaluate, export; default: {Bench.examples}")
    add("--threads", type=_positive, metavar="N", help="default: one for each core")
    add("--bundle", metavar="FOLDER", help="in place of the default bundle")
    add("--networks", metavar="NAMES", help=f"the paper's; default: {NETWORKS}")
    add("--cache", type=Path, metavar="FOLDER", help="for bundles and exports; default: benchmarks/ in virreq's cache")
    options = parser.parse_args(arguments)
    if options.sections == ["all"]:
        options.sections = [*SECTIONS]
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    return options


def machine(threads: int | None) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("virreq", "onnxruntime", "torch"))
    return f"{cpu}, {threads or os.cpu_count()} thread(s). Python {platform.python_version()}, {libraries}."


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_options(arguments))
    sections = options.pop("sections")
    os.environ["PYTHONWARNINGS"] = QUIET
    warnings.filterwarnings(*QUIET.split(":"))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), **options)
        print(machine(bench.threads), flush=True)
        try:
            for name in sections:
                print(f"({name} took {seconds(partial(SECTIONS[name], bench)):.0f} s)", file=sys.stderr)
        except VirreqError as error:
            sys.exit(f"benchmarks: {error}")
    for bound in bench.missed:
        print(f"\nMissed: {bound}.")
    sys.exit(bool(bench.missed))
