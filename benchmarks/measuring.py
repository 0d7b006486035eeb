"""Clocks, memory and tables. Nothing of virreq is imported, since the peers' processes use this too."""

import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds(call) for _ in range(repeats))


def peak_mb(process: int | str = "self") -> float:
    """The most resident memory that a process has had. `getrusage` would start from its parent's peak."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    assert found
    return int(found[1]) / 1024


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.01 else 1 if seconds >= 0.001 else 2}f}"


def header(title: str, columns: Iterable[str]) -> None:
    """Starts a Markdown table, whose rows are printed as they are measured."""
    first, *rest = columns
    print(f"\n## {title}\n")
    row(first, *rest)
    print("|---|" + "--:|" * len(rest), flush=True)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
