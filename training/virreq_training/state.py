"""All that a run needs to go on exactly where it was, in one safetensors file."""

import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import nn

from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError
from virreq_sdk.files import write_file
from virreq_training.checkpoint import HEADER, check_tensors
from virreq_training.recipe import Recipe

FORMAT_VERSION = 1


class _Version(BaseModel):
    format_version: int = FORMAT_VERSION


class Progress(_Version):
    """Randomness needs no record: every step seeds its own."""

    recipe: dict[str, Any]
    step: int = 0
    seconds: float = 0.0  # spent in steps
    weights: tuple[Weights, ...] = ()
    scaler: dict[str, Any] = {}  # fp16's gradient scale


def save_state(path: Path, progress: Progress, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for name, weight in network.named_parameters():
        tensors |= {f"{name}/{key}": tensor for key, tensor in optimiser.state.get(weight, {}).items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(tensors, {HEADER: progress.model_dump_json()}))


def load_state(path: Path, recipe: dict[str, Any], network: nn.Module, optimiser: torch.optim.Optimizer) -> Progress:
    """Other settings than the network and the kind of optimiser may have changed, such as the rate after a NaN."""
    groups: dict[str, dict[str, torch.Tensor]] = {"network": {}}
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(HEADER, "")
            if (version := _Version.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}, newer than this virreq reads: upgrade it")
            progress = Progress.model_validate_json(text)
            old = Recipe.model_validate(progress.recipe).model_dump(mode="json")  # with the settings added since
            for key in file.keys():  # noqa: SIM118
                owner, _, name = key.partition("/")
                groups.setdefault(owner, {})[name] = file.get_tensor(key)
    except (safetensors.SafetensorError, ValidationError):
        raise InputError(f"{path} is damaged: start a new run from the checkpoint beside it") from None

    if (old["network"], old["optimiser"]["kind"]) != (recipe["network"], recipe["optimiser"]["kind"]):
        raise InputError(f"the run in {path.parent} has another network or kind of optimiser: choose another --out")
    if changed := [key for key in recipe if recipe[key] != old.get(key)]:
        warnings.warn(f"the run goes on with other settings: {', '.join(changed)}", stacklevel=2)
    check_tensors(groups["network"], network.state_dict())
    network.load_state_dict(groups["network"])
    for name, weight in network.named_parameters():
        if weight.requires_grad and name in groups:
            # Fused optimisers take it for granted that a moment lies in memory as its weight does.
            optimiser.state[weight] = {
                key: tensor.to(weight.device) if key == "step" else torch.empty_like(weight).copy_(tensor)
                for key, tensor in groups[name].items()
            }
    return progress.model_copy(update={"recipe": recipe})
