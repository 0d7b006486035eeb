"""Writes the stock ONNX exports into a new folder, with SigLIP's tokenizer or the checkpoints of `--networks`."""

import argparse
import logging
import warnings
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.peers.glue import TEXT, TOKENIZER
from benchmarks.peers.stock import SIGLIP, SIGLIP_TOKENS, stock_model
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
        if TEXT in options.models:
            tokenizer = Tokenizer.from_pretrained(SIGLIP)
            tokenizer.enable_padding(length=SIGLIP_TOKENS)
            tokenizer.save(str(folder / TOKENIZER), pretty=False)
        for name in options.models:
            stock_model(name, folder).export(folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
