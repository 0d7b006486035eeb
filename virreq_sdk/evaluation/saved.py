"""Predictions that are saved trees, from any system."""

from collections.abc import Sequence
from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.formats.dataset import Sample
from virreq_sdk.formats.folder import Folder


def saved_trees(source: Path, samples: Sequence[Sample]) -> list[Path]:
    """Each sample's tree: the file that is named after its image, `a.json` or `a.jpg.json`, in any subfolder."""
    folder = Folder(source)
    by_name: dict[str, list[Path]] = {}
    for path in folder.ending(".json"):
        by_name.setdefault(path.stem, []).append(path)

    owners: dict[Path, Sample] = {}
    for sample in samples:
        found = by_name.get(sample.image.name) or by_name.get(sample.image.stem, [])
        found = [path for path in found if path.parent == (folder.root / sample.name).parent] or found
        if len(found) != 1:
            raise InputError(
                f"{source} has {len(found) or 'no'} trees for {sample.image.name}: "
                f"save one as {sample.name}.json, even if it is empty"
            )
        if (other := owners.setdefault(found[0], sample)) is not sample:
            raise InputError(f"{found[0]} fits both {other.image} and {sample.image}: save a tree for each image")
    return list(owners)
