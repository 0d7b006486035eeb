"""Fits the two numbers for each of SigLIP's pooling heads that make its patches more telling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from virreq_export.calibration.regions import masks_of, spread
from virreq_export.clip_dino_graphs import SiglipImage, stretch
from virreq_export.siglip import load_siglip
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.labels import Label
from virreq_sdk.models.clip_dino import CLIP_PATCH, ClipDino
from virreq_sdk.models.cues import SCALE
from virreq_sdk.tree import Node

HEADS, STEPS, CELLS = 12, 300, 128
FOCUS = 7  # between the graph's two
CENTRING = 0.55  # this share of a label's mean logit in the node is taken off, about as the formulas do


@dataclass
class _Example:
    values: Tensor
    logits: Tensor
    grid: tuple[int, int, int, int]  # the rows and columns of the patches, then of the cells
    dino: Tensor
    queries: Tensor  # (labels, 768), less the mean rival
    truth: Tensor  # (labels, cells)
    inside: Tensor


def fit_heads(family: ClipDino, datasets: Sequence[tuple[Dataset, int, bool]]) -> dict[str, list[float]]:
    """From that many images of each dataset, and its objects' parts if so marked. A rare label counts for more."""
    torch.manual_seed(0)
    siglip = SiglipImage(load_siglip().vision_model, [1.0] * HEADS, [0.0] * HEADS).requires_grad_(False)
    sets = []
    for dataset, count, parts in datasets:
        concepts = dataset.knowledge.things[0].parts if parts else dataset.knowledge.concepts
        scenes = (dataset[index] for index in spread(dataset, count))
        nodes = (node for scene in scenes for node in (scene.children if parts else [scene]))
        examples = [_example(family, siglip, node, [concept.label for concept in concepts]) for node in nodes]
        rarity = (torch.stack([each.truth.sum(1) for each in examples]).sum(0) + 20) ** -0.7
        sets.append(([each for each in examples if each.truth.any()], rarity))

    scales = torch.zeros(len(sets), requires_grad=True)
    optimiser = torch.optim.Adam([siglip.gains.requires_grad_(), scales], 0.03)
    optimiser.add_param_group({"params": [siglip.trust.requires_grad_()], "lr": 0.003})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        for (examples, rarity), scale in zip(sets, scales, strict=True):
            loss = _loss(siglip, examples[int(torch.randint(len(examples), ()))], rarity, scale.exp())
            (loss + 0.01 * (siglip.gains - 1).square().sum() + siglip.trust.square().sum() * 0.3).backward()
        optimiser.step()
        schedule.step()
    fitted = {"gains": siglip.gains, "trust": siglip.trust}
    return {name: [round(value, 3) for value in each.flatten().tolist()] for name, each in fitted.items()}


def _example(family: ClipDino, siglip: SiglipImage, node: Node, labels: list[Label]) -> _Example:
    assert node.scene.photo
    handle = family.encode(node.scene.photo, family.window(node.scene.box, node.box))
    columns, rows = (round(side / family.settings.finer) for side in handle.cells)
    pixels = node.scene.photo.resized((columns * CLIP_PATCH, rows * CLIP_PATCH), handle.window)
    queries = family.words.queries(labels, node.path)
    masks = [*(masks_of(node, [label.name]) for label in labels), node.shape]
    shares = torch.tensor(np.stack([mask.coverage(handle.window, handle.cells).ravel() for mask in masks]))
    return _Example(
        *siglip.heads(torch.tensor(pixels)),
        grid=(rows, columns, *handle.cells[::-1]),
        dino=torch.tensor(handle.features.dino),
        queries=torch.tensor(queries.vectors[queries.starts] - family.words.rivals(node.path).mean(axis=0)),
        truth=shares[:-1],
        inside=shares[-1],
    )


def _loss(siglip: SiglipImage, example: _Example, rarity: Tensor, scale: Tensor) -> Tensor:
    patches = siglip.pool(example.values, example.logits)[0].unflatten(0, example.grid[:2])
    labelled, anywhere = (torch.multinomial(each, CELLS, True) for each in (rarity @ example.truth, example.inside))
    affinity = (FOCUS * example.dino[torch.cat([labelled, anywhere])] @ example.dino.T).softmax(1)
    cells = nn.functional.normalize(affinity @ stretch(patches, *example.grid[2:], "bilinear"), dim=1)
    logits = SCALE * scale * cells @ example.queries.T
    targets = nn.functional.normalize(example.truth[:, labelled].T * rarity, p=1)
    return nn.functional.cross_entropy(logits[:CELLS] - CENTRING * logits[CELLS:].mean(0), targets)
