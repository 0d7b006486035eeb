"""A distillation's steps: label, hold some back, train, export, compare."""

import math
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from virreq_export.checkpoints import checkpoint_source
from virreq_export.distill.comparison import Comparison, compare
from virreq_export.distill.labelling import label
from virreq_export.sources import ExportedFamily
from virreq_export.writer import Load, Report, write_bundle
from virreq_sdk.batch.results import check_writable
from virreq_sdk.errors import InputError
from virreq_sdk.files import check_free
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.recognizer import Recognizer
from virreq_training.checkpoint import Checkpoint
from virreq_training.data import Example, Material, hold_back
from virreq_training.loop import train
from virreq_training.recipe import Recipe

FAMILIES = ("segformer", "condinst")
CALIBRATION = 8  # photographs


@dataclass(frozen=True)
class Job:
    photos: Mapping[Path, Path]  # files by name
    knowledge: Knowledge
    minutes: float
    out: Path
    work: Path
    teacher: str | None = None
    trees: Path | None = None
    configs: tuple[str, str] = ("laptop-segformer", "laptop-condinst")
    device: str = "auto"
    threads: int | None = None

    def run(self, report: Report = lambda _: None) -> Comparison:
        recipes = self._checked_recipes()
        teacher = Recognizer.load(self.teacher, self.device, self.threads)
        datasets = label(self.photos, self.knowledge, teacher, self.work / "trees", self.trees, report)
        # Each kind is split by itself, so that corrected trees both teach and test.
        (corrected, held_corrected), (labelled, held_labelled) = (
            hold_back([Example(dataset, index) for index in range(len(dataset))], recipes[0].held_back)
            for dataset in datasets
        )
        material = Material([*corrected, *labelled], [*held_corrected, *held_labelled], self.knowledge)
        if not material.validation:
            raise InputError("there are too few photographs to hold one back: distilling needs a few dozen at least")
        if not self._has_instances(material.training):
            report("There are no instances to learn from, so the bundle answers clicks as the teacher does")
            recipes = recipes[:1]

        type1, *type2 = self._students(recipes, material, report)
        teachers = partial(ExportedFamily, teacher.bundle, teacher.bundle.manifest.type2)
        write_bundle(self.out, type1, type2[0] if type2 else teachers, report)
        report("Comparing the student with the teacher")
        student = Recognizer.load(self.out, self.device, self.threads)
        rows = compare(teacher, student, self.knowledge, held_corrected, held_labelled)
        return Comparison(len(material.training), len(material.validation), len(datasets[0]), rows)

    def _checked_recipes(self) -> list[Recipe]:
        """Refuse now what would fail after the training."""
        if not 0 < self.minutes < math.inf:
            raise InputError(f"--minutes is a number above 0, not {self.minutes}")
        if self.trees and not self.trees.is_dir():
            raise InputError(f"{self.trees} is not a folder: --trees names the folder of corrected trees")
        if self.work.resolve().is_relative_to(self.out.resolve()):
            raise InputError(f"--work lies inside the bundle {self.out}: name a folder outside it")
        check_writable(self.out)
        check_writable(self.work)
        check_free(self.out)
        recipes = [Recipe.load(config) for config in self.configs]
        for config, recipe, family in zip(self.configs, recipes, FAMILIES, strict=True):
            if recipe.network.family != family:
                raise InputError(f"{config} trains {recipe.network.family}, where {family} is needed")
        return recipes

    def _has_instances(self, examples: Sequence[Example]) -> bool:
        """Also warns of labels that the student will have no example of."""
        countable = Vocabulary(self.knowledge).countable
        found = {(node.path, node.kind) for each in examples for node in each.dataset.tree(each.index).walk()}
        paths = {path for path, _ in found}
        if missing := ["/".join(path) for path in countable if path not in paths]:
            warnings.warn(f"found in no photograph, and so not learnt: {', '.join(missing):.200}", stacklevel=2)
        return any(countable.get(path) and kind == "instance" for path, kind in found)

    def _students(self, recipes: Sequence[Recipe], material: Material, report: Report) -> list[Load]:
        """The networks share the time evenly. Every distillation has a run folder of its own."""
        self.work.mkdir(parents=True, exist_ok=True)
        runs = Path(tempfile.mkdtemp(prefix="run-", dir=self.work))
        spread = material.training[:: math.ceil(len(material.training) / CALIBRATION)]
        photos = [Photo.open(each.dataset.image(each.index)) for each in spread]
        device = {"tensorrt": "cuda"}.get(self.device, self.device)
        if self.threads:
            torch.set_num_threads(self.threads)
        students: list[Load] = []
        for recipe in recipes:
            report(f"Training {recipe.network.family}")
            timed = recipe.model_copy(update={"steps": None, "minutes": self.minutes / len(recipes)})
            outcome = train(timed, material, runs / recipe.network.family, device=device, report=report)
            students.append(partial(checkpoint_source, Checkpoint.load(outcome.checkpoint), photos))
        return students
