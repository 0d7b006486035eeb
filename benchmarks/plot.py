"""Draws accuracy against latency: a panel for each measure, and in it a line for each bundle through its settings."""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

DATA = Path(__file__).with_name("accuracy.csv")
OUT = Path(__file__).parents[1] / "docs" / "accuracy-latency.png"
MARKERS = "osD^vP"
MIN_SPAN = 12  # points of accuracy on a panel's axis, so that noise does not look like a slope


class Measurement(NamedTuple):
    measure: str
    time: str  # what was timed
    bundle: str
    setting: str
    ms: float
    percent: float


def read(path: Path) -> list[Measurement]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [Measurement(**row | {"ms": float(row["ms"]), "percent": float(row["percent"])}) for row in rows]


def draw(measurements: Sequence[Measurement]) -> Figure:
    panels = list(dict.fromkeys((each.measure, each.time) for each in measurements))
    bundles = list(dict.fromkeys(each.bundle for each in measurements))
    figure, lines = Figure((3.8 * len(panels), 3.6), layout="constrained"), {}
    for (measure, time), axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        shown = sorted((each for each in measurements if each[:2] == (measure, time)), key=lambda each: each.ms)
        for number, bundle in enumerate(bundles):
            points = [(each.ms, each.percent) for each in shown if each.bundle == bundle]
            if points:
                style = {"color": f"C{number}", "marker": MARKERS[number % len(MARKERS)]}
                [lines[bundle]] = axes.plot(*zip(*points, strict=True), **style)
        for each in shown:
            axes.annotate(each.setting, (each.ms, each.percent), (0, 7), textcoords="offset points", ha="center")
        low, high = (extreme(each.percent for each in shown) for extreme in (min, max))
        margin = max(0.15 * (high - low), (MIN_SPAN - high + low) / 2)
        axes.set(title=measure, xlabel=f"{time}, ms", ylabel="%", xscale="log", ylim=(low - margin, high + margin))
        axes.set_xlim(shown[0].ms / 1.7, shown[-1].ms * 1.7)
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 3)),
            major_formatter=StrMethodFormatter("{x:,g}"),
            minor_formatter=NullFormatter(),
        )
        axes.grid(alpha=0.3)
    figure.legend([lines[name] for name in bundles], bundles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help=f"with the columns {', '.join(Measurement._fields)}")
    parser.add_argument("--out", type=Path, default=OUT, help="its suffix gives the format")
    options = parser.parse_args(arguments)
    draw(read(options.data)).savefig(options.out, dpi=110)
    print(options.out)


if __name__ == "__main__":
    main()
