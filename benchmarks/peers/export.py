"""Writes the stock ONNX exports into a new folder, and with `--networks` the untrained checkpoints behind them."""

import argparse
import logging
import warnings
from pathlib import Path

from benchmarks.peers.stock import stock_model
from virreq_export.untrained import named_config, untrained
from virreq_sdk.files import new_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--networks")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the exporter's notes on its own internals
    warnings.simplefilter("ignore")
    with new_folder(options.folder) as folder:
        if options.networks:
            for name in options.networks.split("+"):
                family = name.partition("-")[0]
                untrained(named_config(name, family)).save(folder / f"{family}.safetensors")
        for name in options.models:
            stock_model(name, folder).export(folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
