"""Predictions that are saved trees, from any system."""

from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.formats.dataset import Dataset, Sample
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.tree import Scene


class SavedTrees:
    """A tree belongs to the image that its own file is named after: `a.json` or `a.jpg.json`, in any subfolder."""

    def __init__(self, folder: PathLike, dataset: Dataset, count: int) -> None:
        self.trees = open_dataset(folder, format="trees", split="all")
        self._by_name: dict[str, list[int]] = {}
        for index, sample in enumerate(self.trees.samples):
            self._by_name.setdefault(sample.annotation.stem, []).append(index)
        self.indices = [self._index(sample, Path(folder)) for sample in dataset.samples[:count]]
        owners: dict[int, Sample] = {}
        for index, sample in zip(self.indices, dataset.samples, strict=False):
            if (other := owners.setdefault(index, sample)) is not sample:
                file = self.trees.samples[index].annotation
                raise InputError(f"{file} fits both {other.image} and {sample.image}: save a tree for each image")

    def file(self, index: int) -> Path:
        return self.trees.samples[self.indices[index]].annotation

    def __getitem__(self, index: int) -> Scene:
        return self.trees.tree(self.indices[index])

    def _index(self, sample: Sample, folder: Path) -> int:
        found = self._by_name.get(sample.image.name) or self._by_name.get(sample.image.stem, [])
        if len(found) > 1:
            place = Path(sample.name).parent
            found = [i for i in found if self.trees.samples[i].annotation.parent == folder.absolute() / place] or found
        if len(found) != 1:
            raise InputError(
                f"{folder} has {len(found) or 'no'} trees for {sample.image.name}: "
                f"save one as {sample.name}.json, even if it is empty"
            )
        return found[0]
