"""A network made ready to train: its first weights, what of it is frozen, and its optimiser."""

from typing import Any

import torch
from torch import Tensor, nn

from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError
from virreq_training.checkpoint import Checkpoint, Network, build_network, check_tensors
from virreq_training.condinst import CondInst
from virreq_training.importers import import_condinst, import_encoder
from virreq_training.recipe import Recipe
from virreq_training.san import San
from virreq_training.san_importers import import_clip, import_san
from virreq_training.task import Task

NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)
EMBEDDINGS = ("positions", "queries", "sls")
FREE_SETTINGS = {"adapter", "sizing", "windows"}  # a frozen network computes the same, whatever these are


class Learner(nn.Module):
    """All that has gradients happens in `forward`, as torch's distributed wrapper needs."""

    def __init__(self, recipe: Recipe, task: Task[Any]) -> None:
        super().__init__()
        self.recipe, self.task = recipe, task
        torch.manual_seed(recipe.seed)
        self.network: Network = build_network(recipe.network)
        for module in self._frozen():
            module.requires_grad_(False)
        if isinstance(self.network, San) and not recipe.adapting:
            self.network.clip.requires_grad_(recipe.san.clip_rate > 0)
            self.network.clip.positions.requires_grad_(recipe.san.clip_positions)
        if recipe.adapting:
            self.network.requires_grad_(False).get_submodule("adapter").requires_grad_(True)

    def forward(self, pixels: Tensor, embeddings: Tensor) -> Any:
        """For (batch, ..., height, width, channels) uint8. Channels stay last in memory, for fast convolutions."""
        return self.task.forward(self.network, pixels.movedim(-1, -3).float(), embeddings)

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode and not self.recipe.adapting)  # beside an adapter, all stays as it is
        # transformers has a DropPath class of its own for each model.
        drops = [each for each in self.modules() if "Drop" in type(each).__name__ and not self.recipe.dropout]
        for module in (*self._frozen(), *drops):
            module.eval()
        return self

    def start(self) -> tuple[Weights, ...]:
        """Load the recipe's first weights. Returns where they came from."""
        start, network = self.recipe.start, self.network
        if start is None:
            return import_clip(network) if isinstance(network, San) else ()
        if start.layout == "checkpoint":
            return self._continue(Checkpoint.load(start.weights, network.config.family), start.weights)
        if start.layout == "encoder" and not isinstance(network, San):
            return (import_encoder(network, start.weights, start.licence),)
        if start.layout == "condinst" and isinstance(network, CondInst):
            return (import_condinst(network, start.weights, start.licence),)
        if start.layout == "san" and isinstance(network, San):
            return import_san(network, start.weights, start.licence)
        raise InputError(f"start.layout is {start.layout}, which a {network.config.family} network cannot start from")

    def _continue(self, checkpoint: Checkpoint, name: str) -> tuple[Weights, ...]:
        """A checkpoint without an adapter leaves this network's as it is."""
        then, now = (each.config.model_dump(exclude=FREE_SETTINGS) for each in (checkpoint.network, self.network))
        if self.recipe.adapting and (key := next((key for key in now if now[key] != then[key]), None)):
            raise InputError(f"{name} was trained with network.{key}={then[key]!r}: extend the config that trained it")
        own = self.network.state_dict()
        tensors = {key: each for key, each in own.items() if key.startswith("adapter.")}
        tensors |= checkpoint.network.state_dict()
        try:
            check_tensors(tensors, own)
        except InputError as error:
            raise InputError(f"{name} does not fit this config's network: {error}") from None
        self.network.load_state_dict(tensors)
        return checkpoint.weights

    def optimiser(self) -> torch.optim.Optimizer:
        """Each group has the `factor` on its rate. Norms, biases, temperatures and embeddings do not decay."""
        settings = self.recipe.optimiser
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, weight in self.network.named_parameters():
            if weight.requires_grad:
                factor = 1.0 if name.startswith("encoder.") else settings.head_factor
                if name.startswith("clip.") and name != "clip.positions":
                    factor = self.recipe.san.clip_rate
                decays = weight.ndim > 1 and not name.endswith(EMBEDDINGS)
                groups.setdefault((factor, settings.weight_decay * decays), []).append(weight)
        listed = [{"params": each, "factor": factor, "weight_decay": decay} for (factor, decay), each in groups.items()]
        if settings.kind == "sgd":
            return torch.optim.SGD(listed, settings.rate, momentum=0.9)
        return torch.optim.AdamW(listed, settings.rate, fused=True)

    def _frozen(self) -> list[nn.Module]:
        if isinstance(self.network, San):
            if self.recipe.frozen or self.recipe.frozen_norms != "none":
                raise InputError("frozen and frozen_norms are not for SAN: set san.clip_rate")
            return []
        body = dict(self.network.encoder.body.named_modules())
        if unknown := [name for name in self.recipe.frozen if not name or name not in body]:
            names = ", ".join(name for name in body if name and "." not in name)
            raise InputError(f"frozen: the encoder has no module {unknown[0]!r}, but {names}")
        scope = {"none": nn.Module(), "encoder": self.network.encoder, "all": self.network}[self.recipe.frozen_norms]
        return [*(body[name] for name in self.recipe.frozen), *(m for m in scope.modules() if isinstance(m, NORMS))]
