"""The paper's networks by a stock route. Only the graphs differ: what comes before and after them is the SDK's."""

from pathlib import Path

import numpy as np

from benchmarks.peers.engines import Engine, open_engine
from virreq_sdk import Recognizer
from virreq_sdk.backends.base import Backend, Graph
from virreq_sdk.bundle import Bundle
from virreq_sdk.texts import MAX_TOKENS


class StockBackend(Backend):
    device = "cpu"

    def __init__(self, bundle: Bundle, engine: Engine) -> None:
        super().__init__(bundle)
        self.engine = engine

    def load(self, name: str) -> Graph:
        model = self.engine(name)
        if not name.endswith(".text"):
            return model
        return lambda inputs: model({"tokens": _padded(np.asarray(inputs["tokens"]))})


def _padded(tokens: np.ndarray) -> np.ndarray:
    return np.pad(tokens, ((0, 0), (0, MAX_TOKENS - tokens.shape[1])))


def stock_recognizer(bundle: Path, kind: str, folder: Path, threads: int | None) -> Recognizer:
    return Recognizer(StockBackend(Bundle(bundle), open_engine(kind, folder, threads)))
