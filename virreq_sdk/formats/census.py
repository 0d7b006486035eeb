"""A knowledge base from what a dataset's annotations hold."""

from collections import Counter

from virreq_sdk.errors import InputError
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.vocabulary import knowledge_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.progress import track


def derive_knowledge(dataset: Dataset, min_count: int = 1) -> tuple[Knowledge, Counter[LabelPath]]:
    """Every scene class that occurs, and the parts with at least `min_count` masks under their parent.

    Also returns the number of masks at each path, kept or not.
    """
    counts = Counter[LabelPath]()
    countable: set[LabelPath] = set()
    for index in track(range(len(dataset)), "Counting"):
        for path, counted in dataset.census(index):
            if path[:1] in dataset.vocabulary.countable:
                counts[path] += 1
                countable.update([path] if counted else [])
    if not counts:
        raise InputError("the dataset has no masks to derive a knowledge base from")

    def common(path: LabelPath) -> bool:
        return len(path) == 1 or (counts[path] >= min_count and common(path[:-1]))

    return knowledge_of({path: path in countable for path, _ in counts.most_common() if common(path)}), counts
