"""Scores a bundle, or saved trees, on a dataset. docs/evaluation.md describes the protocols."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.evaluation.protocol import Predictor, Protocol
from virreq_sdk.evaluation.saved import saved_trees
from virreq_sdk.files import PathLike
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.annotations import BACKGROUND
from virreq_sdk.formats.dataset import Dataset, naming
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.metrics import Gate, Scorer, Scores
from virreq_sdk.progress import track
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.tree import Scene

__all__ = ["Case", "Evaluation", "Protocol", "evaluate"]


@dataclass(frozen=True)
class Case:
    index: int  # in the dataset
    hpq: float
    prediction: Scene  # without its photo


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    worst: list[Case]  # the lowest HPQ first


def evaluate(
    dataset: Dataset,
    system: Recognizer | PathLike,
    *,
    knowledge: Knowledge | None = None,
    protocol: Protocol | None = None,
    gate: Gate = "mask",
    limit: int | None = None,
    worst: int = 10,
) -> Evaluation:
    """`system` is a recognizer, or a folder of saved trees. `knowledge` is by default the dataset's own."""
    knowledge, protocol = knowledge or dataset.knowledge, protocol or Protocol()
    count = min(len(dataset), limit or len(dataset))
    scorer = Scorer(knowledge, gate=gate, instances=dataset.has_instances)
    if not set(scorer.vocabulary.children[()]) & set(dataset.vocabulary.children[()]):
        names = ", ".join(dataset.vocabulary.children[()][:5])
        raise InputError(f"the knowledge base has none of the dataset's classes, such as {names}: use their names")
    source: Recognizer | list[Path]
    if isinstance(system, Recognizer):
        if not dataset.has_instances and (protocol.gamma is not None or protocol.given == "instances"):
            raise InputError(f"a {dataset.format} dataset has no instances to click on or to start from")
        dataset.check_images()
        source = system
    elif protocol != Protocol():
        raise InputError("saved trees are scored as they are: leave out the options that say how a bundle is asked")
    else:
        source = saved_trees(Path(system), dataset.samples[:count])

    cases: list[Case] = []
    unknown: set[LabelPath] = set()
    for index in track(range(count), "Scoring"):
        if isinstance(source, list):
            truth, prediction = dataset.tree(index), tree_file.load(source[index])
            unknown |= {node.path for node in prediction.walk()} - scorer.vocabulary.countable.keys()
            with naming(source[index]):
                hpq = scorer.add(truth, prediction)
        else:
            truth = dataset[index]
            prediction = Predictor(source, knowledge, protocol, truth, index).predict(dataset.has_instances)
            prediction.photo = prediction.responder = None
            hpq = scorer.add(truth, prediction)
        if hpq is not None:
            cases = sorted([*cases, Case(index, hpq, prediction)], key=lambda case: case.hpq)[:worst]
    if strays := sorted("/".join(path) for path in unknown - {(), (BACKGROUND,)}):
        warnings.warn(f"not scored, since the knowledge base lacks them: {', '.join(strays):.200}", stacklevel=2)
    return Evaluation(scorer.scores(), cases)
