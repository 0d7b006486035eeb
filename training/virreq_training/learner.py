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
from virreq_training.task import Task

NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


class Learner(nn.Module):
    """All that has gradients happens in `forward`, as torch's distributed wrapper needs."""

    def __init__(self, recipe: Recipe, task: Task[Any]) -> None:
        super().__init__()
        self.recipe, self.task = recipe, task
        torch.manual_seed(recipe.seed)
        self.network: Network = build_network(recipe.network)
        for module in self._frozen():
            module.requires_grad_(False)

    def forward(self, pixels: Tensor, embeddings: Tensor) -> Any:
        """For (batch, height, width, 3) uint8. Channels stay last in memory, where convolutions are fastest."""
        return self.task.forward(self.network, pixels.permute(0, 3, 1, 2).float(), embeddings)

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode)
        # transformers has a DropPath class of its own for each model.
        drops = [each for each in self.modules() if "Drop" in type(each).__name__ and not self.recipe.dropout]
        for module in (*self._frozen(), *drops):
            module.eval()
        return self

    def start(self) -> tuple[Weights, ...]:
        """Load the recipe's first weights. Returns where they came from."""
        start, network = self.recipe.start, self.network
        if start is None:
            return ()
        if start.layout == "encoder":
            return (import_encoder(network, start.weights, start.licence),)
        if start.layout == "condinst":
            if not isinstance(network, CondInst):
                raise InputError("start.layout is condinst, but the network is not CondInst")
            return (import_condinst(network, start.weights, start.licence),)
        checkpoint = Checkpoint.load(start.weights, network.config.family)
        try:
            check_tensors(checkpoint.network.state_dict(), network.state_dict())
        except InputError as error:
            raise InputError(f"{start.weights} does not fit this config's network: {error}") from None
        network.load_state_dict(checkpoint.network.state_dict())
        return checkpoint.weights

    def optimiser(self) -> torch.optim.Optimizer:
        """Each group has the `factor` on its rate. Norms, biases and temperatures do not decay."""
        settings = self.recipe.optimiser
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, weight in self.network.named_parameters():
            if weight.requires_grad:
                factor = 1.0 if name.startswith("encoder.") else settings.head_factor
                groups.setdefault((factor, settings.weight_decay * (weight.ndim > 1)), []).append(weight)
        listed = [{"params": each, "factor": factor, "weight_decay": decay} for (factor, decay), each in groups.items()]
        if settings.kind == "sgd":
            return torch.optim.SGD(listed, settings.rate, momentum=0.9)
        return torch.optim.AdamW(listed, settings.rate, fused=True)

    def _frozen(self) -> list[nn.Module]:
        body = dict(self.network.encoder.body.named_modules())
        if unknown := [name for name in self.recipe.frozen if not name or name not in body]:
            names = ", ".join(name for name in body if name and "." not in name)
            raise InputError(f"frozen: the encoder has no module {unknown[0]!r}, but {names}")
        scope = {"none": nn.Module(), "encoder": self.network.encoder, "all": self.network}[self.recipe.frozen_norms]
        return [*(body[name] for name in self.recipe.frozen), *(m for m in scope.modules() if isinstance(m, NORMS))]
