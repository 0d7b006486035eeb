"""A checkpoint: one safetensors file with a network's weights, its config and its knowledge base. It holds no code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError, first_fault
from virreq_sdk.files import PathLike, write_file
from virreq_sdk.knowledge import Knowledge
from virreq_training.bpr import Bpr, BprConfig
from virreq_training.condinst import CondInst, CondInstConfig
from virreq_training.san import San, SanConfig
from virreq_training.segformer import SegFormer, SegFormerConfig

FORMAT_VERSION = 1
HEADER = "virreq"  # its key in the file's metadata
PICKLE_MARKS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))  # how torch.save's files start

Config = SegFormerConfig | CondInstConfig | SanConfig | BprConfig
Network = SegFormer | CondInst | San | Bpr
NETWORKS: dict[str, Callable[[Any], Network]] = {"segformer": SegFormer, "condinst": CondInst, "san": San, "bpr": Bpr}


def build_network(config: Config) -> Network:
    return NETWORKS[config.family](config)


class _Version(BaseModel):
    format_version: int


class _Header(_Version):
    config: Config = Field(discriminator="family")
    knowledge: dict[str, list[Any]]
    weights: list[Weights]
    trained: bool


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    knowledge: Knowledge  # what it was trained on
    weights: tuple[Weights, ...] = ()  # the public weights that it started from
    trained: bool = True

    def save(self, path: PathLike) -> None:
        header = _Header(
            format_version=FORMAT_VERSION,
            config=self.network.config,
            knowledge=self.knowledge.to_dict(),
            weights=list(self.weights),
            trained=self.trained,
        )
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        write_file(path, safetensors.torch.save(tensors, {HEADER: header.model_dump_json()}))

    @classmethod
    def load(cls, path: PathLike, family: str | tuple[str, ...] | None = None) -> "Checkpoint":
        """The network is on the CPU, in eval mode. With `family`, or several, a checkpoint of another is refused."""
        try:
            header, tensors = _read(Path(path))
            if family and header.config.family not in (wanted := (family,) if isinstance(family, str) else family):
                raise InputError(
                    f"it holds a {header.config.family} network, where a {' or '.join(wanted)} one is needed"
                )
            with torch.device("meta"):  # nothing is allocated for a config that the tensors do not bear out
                check_tensors(tensors, build_network(header.config).state_dict())
            network = build_network(header.config)
            network.load_state_dict(tensors)
            knowledge = Knowledge(header.knowledge.get("things"), header.knowledge.get("stuff"))
        except InputError as error:
            raise InputError(f"the checkpoint {path} cannot be used: {error}") from None
        return cls(network.eval(), knowledge, tuple(header.weights), header.trained)


def check_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Refuse weights unless their names and shapes are the expected ones, and their values finite."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of the wrong shape": [
            f"{name} ({tuple(tensor.shape)}, not {tuple(expected[name].shape)})"
            for name, tensor in found.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
        "not finite": [name for name, tensor in found.items() if not tensor.isfinite().all()],
    }
    for fault, names in faults.items():
        if names:
            subject = f"{names[0]} and {len(names) - 1} more are" if len(names) > 1 else f"{names[0]} is"
            raise InputError(f"the tensor {subject} {fault}")


def _read(path: Path) -> tuple[_Header, dict[str, Tensor]]:
    if not path.is_file():
        raise InputError("there is no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if (text := (file.metadata() or {}).get(HEADER)) is None:
                raise InputError("it has no virreq config: public weights go through virreq_training.importers")
            if (version := _Version.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise InputError(f"it has format version {version}, newer than this virreq reads: upgrade it")
            return _Header.model_validate_json(text), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except ValidationError as error:
        raise InputError(first_fault(error)) from None
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(4).startswith(PICKLE_MARKS):
                raise InputError(
                    "it is a pickle, which could run code when loaded: convert it with virreq_training.importers"
                ) from None
        raise InputError(f"it is not a whole safetensors file ({error})") from None
