"""Each photograph's tree: the one that a person corrected, or else the teacher's."""

from collections.abc import Callable, Mapping
from pathlib import Path

from virreq_sdk.batch.results import EditedTreeError, Files
from virreq_sdk.cli import complain
from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.dataset import Sample
from virreq_sdk.formats.folder import holds
from virreq_sdk.formats.readers.trees import Trees
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.tree import Scene

REPORT_EVERY = 10  # photographs


class Listed(Trees):
    """Trees whose photographs lie anywhere."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


def label(
    photos: Mapping[Path, Path],
    knowledge: Knowledge,
    teacher: Recognizer,
    own: Path,
    given: Path | None,
    report: Callable[[str], None],
) -> tuple[Listed, Listed]:
    """The corrected trees and the teacher's. Those go to the folder `own`, where a later run finds them again.

    `photos` are by their names, as `virreq parse` uses them for its results. One that cannot be read is left out.
    """
    corrected, labelled = [], []
    for number, (name, file) in enumerate(photos.items()):
        if number % REPORT_EVERY == 0:
            report(f"Labelling photograph {number + 1:,} of {len(photos):,}")
        try:
            photo = Photo.open(file)
        except InputError as error:
            complain(f"{error}. It is left out")
            continue
        folders = [folder / name.parent for folder in (given, own) if folder] + [file.parent]
        places = [folder / f"{stem}.json" for folder in folders for stem in (file.name, file.stem)]
        if tree := next((place for place in places if _is_corrected(place, file, photo)), None):
            corrected.append(Sample(name.as_posix(), file, tree))
            continue
        tree = own / f"{name}.json"
        earlier = Files(file, tree, None).check()  # refuses a person's work on a photograph that has been replaced
        if not (earlier and _is_current(earlier, photo, knowledge, teacher)):
            with teacher.parse(photo, knowledge) as scene:
                scene.save(tree)
        labelled.append(Sample(name.as_posix(), file, tree))
    return Listed(corrected), Listed(labelled)


def _is_corrected(tree: Path, file: Path, photo: Photo) -> bool:
    """A damaged tree is an error, since it may be somebody's work. Other programs' JSON is passed over."""
    if not (tree.is_file() and holds(tree, [tree_file.FORMAT])):
        return False
    record = tree_file.load(tree).image_record
    assert record
    if not record.matches(photo):
        if Path(record.name or "").name == file.name:
            complain(f"{tree} is passed over: {file} has changed since it was saved")
        return False
    try:
        Files(file, tree.resolve(), None).check()
    except EditedTreeError:
        return True
    return False


def _is_current(scene: Scene, photo: Photo, knowledge: Knowledge, teacher: Recognizer) -> bool:
    made_by = scene.bundle, [request.knowledge for request in scene.requests]
    same_photo = scene.image_record is not None and scene.image_record.matches(photo)
    return same_photo and made_by == (teacher.identity, [knowledge.version])
