"""A training run's settings, and the YAML files that hold them. docs/training.md describes every key."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from virreq_sdk.errors import InputError, MissingFileError, first_fault
from virreq_sdk.files import PathLike, read_text
from virreq_sdk.sizing import MAX_SIDE, MIN_SIDE, SIDE_MULTIPLE
from virreq_sdk.yaml_text import compose, tidied
from virreq_training.adapter import Adaptable
from virreq_training.checkpoint import Config

FORMAT_VERSION = 1
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.yaml"))}
MAX_VALUES = 10_000
MAX_DEPTH = 16

Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE, multiple_of=SIDE_MULTIPLE)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Start(Section):
    """The weights to start from."""

    weights: str
    layout: Literal["encoder", "condinst", "san", "checkpoint"] = "encoder"
    licence: str = "see the weights' source"


class Source(Section):
    """A dataset. The first five are the arguments of `open_dataset`."""

    path: str | None = None  # by default, what --data names
    format: str | None = None
    split: str | None = None
    images: str | None = None
    knowledge: str | None = None
    exhaustive: bool = False  # what its masks leave uncovered of a scene is none of its labels, whatever its format
    keep: tuple[Share, ...] = ()  # the share of masks that stay on each level: the paper's incomplete annotation
    without: tuple[str, ...] = ()  # label paths such as car/wheel: it is read as if labelled before they were added
    shots: int | None = Field(default=None, ge=1)  # only so many images for each label that earlier datasets lack
    repeat: int = Field(default=1, ge=1, le=10_000)  # how often an epoch shows each image


class Augmentation(Section):
    crop: tuple[Side, Side] = (512, 512)  # width, height
    scales: tuple[PositiveFloat, PositiveFloat] = (0.5, 2.0)  # of the size at which the network sees an image in use
    flip: bool = True
    jitter: Share = 1.0  # of the paper's changes of colour


class Level(Section):
    """The Type-I loss of one level of the tree."""

    weight: NonNegativeFloat = 1.0
    unlabelled: NonNegativeFloat = 0.01  # the weight of an unlabelled pixel, whose target is "others"
    rivals: Literal["asked", "labelled", "all"] = "asked"


class RegionLoss(Section):
    levels: tuple[Level, ...] = Field(default=(Level(),), min_length=1)  # the last one serves all deeper levels too
    stride: Literal[1, 2, 4, 8] = 1  # of the pixels that are compared
    balance: Share = 0.0  # a pixel weighs its class's count in the batch to the power of minus this
    max_share: Share = 0.75  # a crop is drawn again if one class has more of its labelled pixels


class InstanceLoss(Section):
    sampling: Literal["mask", "centre"] = "mask"
    masks: int = Field(default=500, ge=1)  # the most positive cells of an image whose masks are trained


class SanLoss(Section):
    points: int = Field(default=12_544, ge=4)  # at which a mask is compared
    stride: Literal[1, 2, 4, 8] = 1  # of the true masks
    clip_rate: NonNegativeFloat = 0.0  # the share of the rate at which CLIP's image encoder trains
    clip_positions: bool = True  # whether its position embedding trains, which takes gradients through all of it


class BoundaryLoss(Section):
    patches: int = Field(default=8, ge=1)  # of each image
    cells: tuple[PositiveFloat, PositiveFloat] = (2.0, 14.0)  # in pixels: how coarse the spoilt masks are


class Optimiser(Section):
    kind: Literal["adamw", "sgd"] = "adamw"
    rate: PositiveFloat = 6e-5
    head_factor: PositiveFloat = 10.0  # on the rate of all but the encoder
    weight_decay: NonNegativeFloat = 0.01
    warm_up: Share = 0.01  # of the run
    drops: tuple[Share, ...] | None = None  # where in the run the rate falls to a tenth. Without, it falls steadily
    power: PositiveFloat = 1.0  # of that steady fall
    clip: PositiveFloat | None = None  # the gradient's greatest norm

    def factor(self, done: float, step: float) -> float:
        """On the rate, with the share `done` of the run behind, for a step that takes the share `step`."""
        decay = (1 - done) ** self.power if self.drops is None else 0.1 ** sum(done >= drop for drop in self.drops)
        return decay * (min(1.0, (done + step) / self.warm_up) if self.warm_up else 1.0)


class Recipe(Section):
    network: Config = Field(discriminator="family")
    start: Start | None = None
    knowledge: str | None = None  # by default, all that the datasets know
    data: tuple[Source, ...] = Field(default=(Source(),), min_length=1)
    validation: tuple[Source, ...] = ()
    held_back: float = Field(default=0.1, ge=0, lt=1)  # the share of `data` that validates, if `validation` is empty
    gammas: tuple[Share, ...] = (0.0, 1.0)  # of the clicks that validate CondInst
    augmentation: Augmentation = Augmentation()
    regions: RegionLoss = RegionLoss()
    instances: InstanceLoss = InstanceLoss()
    san: SanLoss = SanLoss()
    boundaries: BoundaryLoss = BoundaryLoss()
    optimiser: Optimiser = Optimiser()
    frozen: tuple[str, ...] = ()  # modules of the encoder
    frozen_norms: Literal["none", "encoder", "all"] = "none"
    dropout: bool = True
    steps: int | None = Field(default=None, ge=1)
    minutes: PositiveFloat | None = None
    batch: int = Field(default=8, ge=1)  # over all processes
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: int = Field(default=0, ge=0)
    save_every: int = Field(default=1000, ge=1)
    validate_every: int | None = Field(default=None, ge=1)
    workers: int = Field(default=0, ge=0)
    cache_mb: int = Field(default=1024, ge=0)

    @model_validator(mode="after")
    def _ends(self) -> "Recipe":
        if self.steps is None and self.minutes is None:
            raise ValueError("give steps or minutes, so that the run ends")
        if self.adapting and not (self.start and self.start.layout == "checkpoint"):
            raise ValueError("an adapter goes on a trained network: set start to {weights: FILE, layout: checkpoint}")
        return self

    @property
    def adapting(self) -> bool:
        """Whether only an adapter trains."""
        return isinstance(self.network, Adaptable) and self.network.adapter is not None

    @classmethod
    def load(cls, source: PathLike, changes: Iterable[str] = ()) -> "Recipe":
        """From a preset's name or a YAML file. Each change is like `optimiser.rate=1e-4`."""
        settings = _read(source, Path(), ())
        for change in changes:
            key, equals, text = change.partition("=")
            if not equals:
                raise InputError(f"a change is KEY=VALUE, such as optimiser.rate=1e-4, not {change!r}")
            value = _parsed(text, change)
            for name in reversed(key.strip().split(".")):
                value = {name: value}
            settings = _merged(settings, value)
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            fault = first_fault(error).replace("Extra inputs are not permitted", "unknown key")
            raise InputError(f"{source}: {fault}: see docs/training.md") from None


def _read(source: PathLike, folder: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    path = PRESETS.get(str(source), folder / source)
    if path.resolve() in extending:
        raise InputError(f"{path} extends itself")
    try:
        settings = _parsed(read_text(path), path)
    except MissingFileError:
        raise MissingFileError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)})") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a mapping of settings: see docs/training.md")
    if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version!r:.20}, not {FORMAT_VERSION}: upgrade virreq")
    if base := settings.pop("extends", None):
        settings = _merged(_read(str(base), path.parent, (*extending, path.resolve())), settings)
    return dict(settings)


def _parsed(text: str, origin: PathLike) -> Any:
    too_big = f"a config has at most {MAX_DEPTH} levels and {MAX_VALUES:,} values"
    try:
        if (root := compose(tidied(text), MAX_VALUES, MAX_DEPTH, too_big)) is None:
            return None
        _check_keys(root)
        return yaml.constructor.SafeConstructor().construct_document(root)
    except (ValueError, LookupError, AttributeError, yaml.YAMLError) as error:  # a value that belies its tag, too
        raise InputError(f"{origin} is not YAML that can be used: {error}") from None


def _check_keys(node: yaml.Node) -> None:
    """Of two sections with one name, PyYAML would drop the first without a word."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise InputError(f"line {key.start_mark.line + 1}: the key {key.value!r} is repeated")
            seen.add(str(key.value))
            _check_keys(value)


def _merged(base: Any, changes: Any) -> Any:
    """Mappings merge key by key, and reach into a list by its indices. Anything else is replaced."""
    if isinstance(changes, Mapping):
        if isinstance(base, Mapping):
            return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
        if isinstance(base, list) and set(changes) <= set(map(str, range(len(base)))):
            return [_merged(old, changes[str(at)]) if str(at) in changes else old for at, old in enumerate(base)]
    return changes
