"""The training loop, on Accelerate: one process, or as many as `torchrun` starts."""

import math
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import InitProcessGroupKwargs, send_to_device
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from virreq_sdk.arrays import Pixels
from virreq_sdk.errors import DeviceError, InputError, VirreqError
from virreq_sdk.files import PathLike
from virreq_training.batches import Batch, Draws, batches
from virreq_training.boundaries import BoundaryTask
from virreq_training.bpr import BprConfig
from virreq_training.checkpoint import Checkpoint
from virreq_training.data import Material
from virreq_training.instances import InstanceTask
from virreq_training.learner import Learner
from virreq_training.proposals import ProposalTask
from virreq_training.recipe import Recipe
from virreq_training.regions import RegionTask
from virreq_training.san import SanConfig
from virreq_training.segformer import SegFormerConfig
from virreq_training.state import Progress, load_state, save_state
from virreq_training.task import Task

CHECKPOINT, STATE = "checkpoint.safetensors", "state.safetensors"
REPORT_SECONDS = 10
PATIENCE = timedelta(hours=2)  # of the other processes, while the first one validates

Report = Callable[[str], None]


class DivergedError(VirreqError):
    """A loss or a weight is no longer finite."""


@dataclass(frozen=True)
class Outcome:
    checkpoint: Path
    steps: int
    seconds: float  # spent in steps
    validation: dict[str, float]  # in percent; only the first process has any


def train(
    recipe: Recipe,
    material: Material,
    out: PathLike,
    *,
    device: str = "auto",
    resume: bool = False,
    report: Report = lambda _: None,
) -> Outcome:
    """Train into the folder `out`. With `resume`, go on from the state there, if there is one."""
    out, task = Path(out), task_of(recipe, material)
    resuming = (out / STATE).exists()
    if resuming and not resume:
        raise InputError(f"{out} holds a run already: go on with --resume, or choose another --out")
    if not resuming and (out / CHECKPOINT).exists():
        raise InputError(f"{out / CHECKPOINT} exists, without a state to resume from: choose another --out")
    if not any(task.teaches(each.dataset.tree(each.index)) for each in material.training):
        raise InputError(f"no training image has {task.wanted}: check the dataset and its knowledge")
    accelerator = _accelerator(device, recipe.precision)
    if recipe.batch % accelerator.num_processes:
        raise InputError(f"a batch of {recipe.batch} cannot be shared by {accelerator.num_processes} processes")
    with closing(_Run(recipe, material, task, out, accelerator, report)) as run:
        return run.finish()


def task_of(recipe: Recipe, material: Material) -> Task[Any]:
    if isinstance(recipe.network, SegFormerConfig):
        return RegionTask(recipe.network, recipe.regions, material.knowledge)
    if isinstance(recipe.network, SanConfig):
        return ProposalTask(recipe.network, recipe.san, material.knowledge)
    if isinstance(recipe.network, BprConfig):
        return BoundaryTask(recipe.network, recipe.boundaries, material.knowledge)
    return InstanceTask(recipe.network, recipe.instances, material.knowledge, recipe.gammas)


def _accelerator(device: str, precision: str) -> Accelerator:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"the device is auto, cpu, cuda or cuda:N, not {device!r}")
    gpu = device != "cpu" and torch.cuda.is_available()
    if device.startswith("cuda") and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"PyTorch finds no GPU for {device}: install its CUDA build, or train with --device cpu")
    if ":" in device:
        torch.cuda.set_device(device)
    if precision == "fp16" and not gpu:
        raise DeviceError("fp16 training needs a GPU: set precision to auto, bf16 or fp32")
    if precision == "auto":  # emulated bf16 is slower than fp32
        native = torch.cuda.is_bf16_supported(False) if gpu else torch.cpu._is_avx512_bf16_supported()
        precision = "bf16" if native else "fp16" if gpu else "fp32"
    AcceleratorState._reset_state(True)  # it would hold a second run in this process to the first one's settings
    group = InitProcessGroupKwargs(backend=None, timeout=PATIENCE)
    return Accelerator(cpu=not gpu, mixed_precision="no" if precision == "fp32" else precision, kwargs_handlers=[group])


class _Run:
    def __init__(
        self, recipe: Recipe, material: Material, task: Task[Any], out: Path, accelerator: Accelerator, report: Report
    ) -> None:
        self.recipe, self.material, self.task, self.out, self.accelerator = recipe, material, task, out, accelerator
        self.leads = accelerator.is_main_process
        self.report = report if self.leads else lambda _: None
        self.report("Loading the weights")
        task.lexicon.embeddings()  # now, since loading CLIP takes time and draws random numbers
        self.learner = Learner(recipe, task)
        if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(self.learner)
        self.learner.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = self.learner.optimiser()
        settings = recipe.model_dump(mode="json")
        if (out / STATE).exists():
            self.progress = load_state(out / STATE, settings, self.learner.network, self.optimiser)
        else:
            self.progress = Progress(recipe=settings, weights=self.learner.start())
        if accelerator.scaler and self.progress.scaler:
            accelerator.scaler.load_state_dict(self.progress.scaler)
        self.saved = self.progress.step
        self.model, self.stepper = accelerator.prepare(self.learner.train(), self.optimiser)
        # What a killed run logged after its last save is dropped.
        self.board = SummaryWriter(out / "tensorboard", purge_step=self.saved + 1) if self.leads else None

    def close(self) -> None:
        if self.board:
            self.board.close()

    def finish(self) -> Outcome:
        recipe, progress, accelerator = self.recipe, self.progress, self.accelerator
        draws = Draws(self.material.training, self.task, recipe)
        place = accelerator.process_index, accelerator.num_processes
        stream = batches(draws, progress.step, *place, pinned=accelerator.device.type == "cuda")
        recent: list[float] = []
        reported = progress.seconds
        while self._done() < 1:
            started = time.monotonic()
            recent.append(self._step(next(stream)))
            # All processes must agree on the clock, since it sets the rate and ends the run.
            spent = torch.tensor(time.monotonic() - started, device=accelerator.device)
            progress.seconds += float(accelerator.reduce(spent, "mean"))
            progress.step += 1
            if progress.seconds - reported >= REPORT_SECONDS:
                done = min(1.0, self._done())
                left = progress.seconds * (1 / done - 1) / 60
                self.report(f"Step {progress.step:,} ({done:.0%}, {left:.1f} min left): loss {np.mean(recent):.3f}")
                recent, reported = [], progress.seconds
            if self._done() < 1 and progress.step % recipe.save_every == 0:
                self._save()
            if self._done() < 1 and recipe.validate_every and progress.step % recipe.validate_every == 0:
                self._validate()
        self._save()
        figures = self._validate()
        accelerator.end_training()
        return Outcome(self.out / CHECKPOINT, progress.step, progress.seconds, figures)

    def _done(self) -> float:
        """The share of the run that lies behind, by steps or by the clock."""
        steps, minutes = self.recipe.steps or math.inf, self.recipe.minutes or math.inf
        return max(self.progress.step / steps, self.progress.seconds / 60 / minutes)

    def _step(self, batch: Batch) -> float:
        accelerator, settings, step, done = self.accelerator, self.recipe.optimiser, self.progress.step, self._done()
        rate = settings.rate * settings.factor(done, done / step if step else 1 / (self.recipe.steps or 1e6))
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        torch.manual_seed(
            np.random.SeedSequence([self.recipe.seed, step, accelerator.process_index]).generate_state(1)[0]
        )
        pixels, targets = send_to_device(batch, accelerator.device, non_blocking=True)
        outputs = self.model(pixels, self.task.lexicon.embeddings(step).to(accelerator.device))
        losses = self.task.losses(outputs, targets, self._total)
        shares = torch.stack(list(losses.values()))
        values = dict(zip(losses, self._total(shares.detach()).tolist(), strict=True))
        if bad := [name for name, value in values.items() if not math.isfinite(value)]:
            raise self._diverged(f"the {bad[0]} loss is {values[bad[0]]} at step {step + 1:,}")
        accelerator.backward(shares.sum() * accelerator.num_processes)  # gradients are averaged, and these are shares
        if settings.clip:
            accelerator.clip_grad_norm_(self.learner.parameters(), settings.clip)
        self.stepper.step()
        self.stepper.zero_grad()
        self._log({"rate": rate} | {f"loss/{name}": value for name, value in values.items()}, step + 1)
        return float(sum(values.values()))

    def _total(self, count: Tensor) -> Tensor:
        total: Tensor = self.accelerator.reduce(count, "sum")
        return total

    def _save(self) -> None:
        network, progress = self.learner.network, self.progress
        if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
            raise self._diverged(f"the weights are not finite after step {progress.step:,}")
        if self.leads:
            progress.scaler = self.accelerator.scaler.state_dict() if self.accelerator.scaler else {}
            # The state goes first: a checkpoint without one is taken for somebody else's.
            save_state(self.out / STATE, progress, network, self.optimiser)
            Checkpoint(network, self.material.knowledge, progress.weights).save(self.out / CHECKPOINT)
        self.saved = progress.step

    def _diverged(self, cause: str) -> DivergedError:
        kept = f"{self.out / CHECKPOINT} is kept as of step {self.saved:,}" if self.saved else "nothing was saved yet"
        return DivergedError(f"{cause}; {kept}: lower optimiser.rate or set optimiser.clip, and go on with --resume")

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        if self.leads and self.material.validation:
            device = self.accelerator.device
            embeddings = self.task.lexicon.embeddings().to(device)

            def run(pixels: Pixels) -> Any:
                return self.learner(torch.tensor(pixels, device=device)[None], embeddings)

            self.learner.eval()
            figures = self.task.validate(run, (example.read() for example in self.material.validation))
            self.learner.train()
            self._log({f"validation/{name}": value for name, value in figures.items()}, self.progress.step)
            self.report(f"Step {self.progress.step:,}: " + ", ".join(f"{n} = {v:.1f}" for n, v in figures.items()))
        self.accelerator.wait_for_everyone()
        return figures

    def _log(self, scalars: dict[str, float], step: int) -> None:
        if self.board:
            for name, value in scalars.items():
                self.board.add_scalar(name, value, step)
