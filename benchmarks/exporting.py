"""How long making a bundle takes, beside the stock export of the same models. Each takes minutes."""

from functools import partial

from benchmarks.bench import Bench, write_stock
from benchmarks.client import virreq
from benchmarks.measuring import header, row, seconds
from benchmarks.peers import glue
from virreq_sdk.bundle import Bundle


def export(bench: Bench) -> None:
    header("Export", ["In seconds", "`virreq export`: all variants, checked", "`torch.onnx.export`: fp32"])
    for networks in (bench.networks, None):
        name = networks or "default"
        out = bench.scratch / name
        ours = seconds(partial(virreq, "export", *["--random"] * bool(networks), name, "--out", out))
        models = list(Bundle(out).manifest.graphs) if networks else glue.MODELS
        stock = seconds(partial(write_stock, bench.scratch / f"stock-{name}", models, networks))
        row(name, f"{ours:.0f}", f"{stock:.0f}")
