"""What every reader is: a lazy sequence of trees, with the knowledge base that they were labelled under."""

import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import ValidationError

from virreq_sdk.errors import InputError, first_fault
from virreq_sdk.formats.annotations import Annotation, descend, flatten, grow
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.tree_file import ImageRecord
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.geometry import Size
from virreq_sdk.images import Photo, open_image, orientation
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.tree import Scene


@dataclass(frozen=True)
class Sample:
    name: str  # unique in its dataset: the image's path from the images' common folder, mostly without its suffix
    image: Path  # where the image is, or should be
    annotation: Path


class Dataset(ABC):
    """`dataset[i]` is a tree with its photo. Nothing is cached, and a dataset can be pickled."""

    format: ClassVar[str]
    has_instances: ClassVar[bool] = True  # if not, a thing's region holds all of its instances, and their parts
    upright: ClassVar[bool] = False  # whether masks were drawn after EXIF rotation
    samples: list[Sample]

    @abstractmethod
    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        """Index the annotation files that `find` gave. `hint` is the user's knowledge base."""

    @classmethod
    @abstractmethod
    def find(cls, folder: Folder) -> list[Path]:
        """This format's annotation files in the folder's chosen split."""

    @abstractmethod
    def _read(self, index: int) -> Scene: ...

    @abstractmethod
    def _knowledge(self) -> Knowledge: ...

    @cached_property
    def knowledge(self) -> Knowledge:
        return self._knowledge()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.knowledge)

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scene:
        scene = self.tree(index)
        scene.photo = self.photo(index, scene)
        return scene

    def __repr__(self) -> str:
        return f"<{self.format} dataset of {len(self)} images>"

    def tree(self, index: int) -> Scene:
        """The masks alone. The image is not decoded and need not be there; if it is, its size is checked."""
        sample = self.samples[index]
        with naming(sample.annotation):
            scene = self._read(index)
        width, height = scene.box.size
        scene.image_record = scene.image_record or ImageRecord(name=sample.image.name, width=width, height=height)
        if sample.image.is_file():
            self._as_stored(index, scene.box.size)
        return scene

    def photo(self, index: int, tree: Scene) -> Photo:
        """The pixels under the masks of `tree(index)`."""
        source = self.image(index)
        with naming(self.samples[index].image):
            if self.orientation(index) == 1 or not self._as_stored(index, tree.box.size):
                return Photo.open(source)
            with open_image(source) as image:
                unturned = image.copy()
            unturned.info = {key: value for key, value in image.info.items() if key == "transparency"}
            return Photo.open(unturned)

    def image(self, index: int) -> Path | bytes:
        """The image's file, not decoded, or its content where the annotation holds it."""
        sample = self.samples[index]
        if not sample.image.is_file():
            raise InputError(
                f"{sample.image.name}, the image of {sample.annotation}, is missing from {sample.image.parent}: "
                "put it there, or name its folder with --images"
            )
        return sample.image

    def check_images(self) -> None:
        """Fail on a missing image now, and not hours into a job."""
        for index in range(len(self)):
            self.image(index)

    def orientation(self, index: int) -> int:
        """The image's EXIF orientation: 1 if it is stored upright."""
        return self._header(index)[1]

    def census(self, index: int) -> list[tuple[LabelPath, bool]]:
        """The path of each mask in an image, and whether it is countable."""
        return [(path, each.role != "stuff") for path, each in descend(flatten(self.tree(index)))]

    def _header(self, index: int) -> tuple[Size, int]:
        source = self.image(index)
        with naming(self.samples[index].image), open_image(source) as image:
            return image.size, orientation(image)

    def _as_stored(self, index: int, size: Size) -> bool:
        """Whether the masks lie on the stored pixels. Tools differ on EXIF, so the size decides where it can."""
        stored, orientation = self._header(index)
        shown = stored[::-1] if orientation > 4 else stored
        if size not in (stored, shown):
            sample = self.samples[index]
            raise InputError(
                f"the masks in {sample.annotation} are {size[0]}x{size[1]}, "
                f"but {sample.image} is {shown[0]}x{shown[1]}: use the image that was labelled"
            )
        return size == stored and not (self.upright and size == shown)

    def _scene(self, size: Size, annotations: Iterable[Annotation], exhaustive: bool = False) -> Scene:
        scene = Scene(size)
        grow(scene, annotations, self.vocabulary, exhaustive)
        return scene


def samples_of(pairs: Sequence[tuple[Path, Path]], folder: Folder | None = None) -> list[Sample]:
    """Name the (image, annotation) pairs. With `folder`, report the images beside them that have no annotation."""
    images = [image for image, _ in pairs]
    present = {image.parent for image in images if image.is_file()} or {image.parent for image in images}
    common = Path(os.path.commonpath(present)) if present else Path()
    names = [image.relative_to(common) if image.is_relative_to(common) else Path(image.name) for image in images]
    stems, seen, samples = Counter(name.with_suffix("") for name in names), Counter[str](), []
    for name, (image, annotation) in zip(names, pairs, strict=True):
        text = (name if stems[name.with_suffix("")] > 1 else name.with_suffix("")).as_posix()
        seen[text] += 1
        samples.append(Sample(text if seen[text] == 1 else f"{text}-{seen[text]}", image, annotation))
    if folder:
        used = {path for pair in pairs for path in pair}
        kinds = {(image.parent, image.suffix) for image in images}
        if left := [path for path in folder.images if (path.parent, path.suffix) in kinds and path not in used]:
            warnings.warn(f"{len(left)} image(s) have no annotation and are left out, such as {left[0]}", stacklevel=2)
    return samples


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file into one line that names it."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{path}: {first_fault(error)}") from None
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
