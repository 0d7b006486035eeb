"""Fits the constants inside the image graph, which make SigLIP's patches more telling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from virreq_export.calibration.regions import masks_of, spread
from virreq_export.clip_dino_graphs import SiglipImage
from virreq_export.layers import stretch
from virreq_export.siglip import load_siglip
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.labels import Label
from virreq_sdk.models.clip_dino import CLIP_PATCH, ClipDino
from virreq_sdk.models.cues import SCALE
from virreq_sdk.tree import Node

HEADS, WIDTH, STEPS, CELLS = 12, 768, 300, 128
OBJECT_IMAGES, OTHER_IMAGES = 150, 45
FOCUS = 7  # between the graph's two
CENTRING = 0.55  # this share of a label's mean logit in the node is taken off, about as the formulas do
BACKGROUND = 8  # what is no object counts as this many labels
GAINS_DECAY, TRUST_DECAY = 0.003, 0.03


@dataclass
class _Example:
    tokens: Tensor
    patches: tuple[int, int]  # rows and columns
    cells: tuple[int, int]
    dino: Tensor
    queries: Tensor  # the labels, then the backgrounds, less the mean rival
    truth: Tensor  # (labels + 1, cells); the last row is what no label covers


def fit_heads(family: ClipDino, objects: Dataset, scenes: Dataset, parts: Sequence[Dataset]) -> dict[str, list[float]]:
    torch.manual_seed(0)
    siglip = SiglipImage(load_siglip().vision_model, [1.0] * HEADS, [0.0] * WIDTH).requires_grad_(False)
    sets = 2 * [_examples(family, siglip, objects, OBJECT_IMAGES, BACKGROUND)]  # they are the most varied
    sets += [_examples(family, siglip, each, OTHER_IMAGES, 0, each is not scenes) for each in (scenes, *parts)]
    deviations = torch.cat([each.tokens[::20] for each in sets[0][0]]).std(0)

    trust, scales = torch.zeros(WIDTH, requires_grad=True), torch.zeros(len(sets), requires_grad=True)
    optimiser = torch.optim.Adam([siglip.gains.requires_grad_(), scales], 0.03)
    optimiser.add_param_group({"params": [trust], "lr": 0.002})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        for index, (examples, weights) in enumerate(sets):
            siglip.trust = trust / deviations
            loss = _loss(siglip, examples[int(torch.randint(len(examples), ()))], weights, scales[index].exp())
            (loss + GAINS_DECAY * (siglip.gains - 1).square().sum() + TRUST_DECAY * trust.square().sum()).backward()
        optimiser.step()
        schedule.step()
    fitted = {"gains": siglip.gains, "trust": siglip.trust}
    return {name: [round(value, 4) for value in each.flatten().tolist()] for name, each in fitted.items()}


def _examples(
    family: ClipDino, siglip: SiglipImage, dataset: Dataset, count: int, background: float, parts: bool = False
) -> tuple[list[_Example], Tensor]:
    """With a weight for each row of their truth, by which a rare label counts for more than its area."""
    labels = [each.label for each in (dataset.knowledge.things[0].parts if parts else dataset.knowledge.concepts)]
    nodes = (
        node for index in spread(dataset, count) for node in (dataset[index].children if parts else [dataset[index]])
    )
    examples = [_example(family, siglip, node, labels) for node in nodes]
    weights = (torch.stack([each.truth.sum(1) for each in examples]).sum(0) + 20) ** -0.7
    weights[-1] *= background
    return [each for each in examples if (weights @ each.truth).any()], weights


def _example(family: ClipDino, siglip: SiglipImage, node: Node, labels: list[Label]) -> _Example:
    assert node.scene.photo
    handle = family.encode(node.scene.photo, family.window(node.scene.box, node.box))
    columns, rows = (round(side / family.settings.finer) for side in handle.cells)
    pixels = node.scene.photo.resized((columns * CLIP_PATCH, rows * CLIP_PATCH), handle.window)
    queries, rivals = family.words.queries(labels, node.path), family.words.rivals(node.path)
    vectors = np.vstack([queries.vectors[queries.starts], rivals[: len(family.level(node.path).backgrounds)]])
    masks = [masks_of(node, [label.name]) for label in labels]
    masks.append(node.shape - masks_of(node, [label.name for label in labels]))
    return _Example(
        tokens=siglip.tokens(torch.tensor(pixels)),
        patches=(rows, columns),
        cells=handle.cells[::-1],
        dino=torch.tensor(handle.features.dino),
        queries=torch.tensor(vectors - rivals.mean(axis=0)),
        truth=torch.tensor(np.stack([mask.coverage(handle.window, handle.cells).ravel() for mask in masks])),
    )


def _loss(siglip: SiglipImage, example: _Example, weights: Tensor, scale: Tensor) -> Tensor:
    patches = siglip.pool(example.tokens)[0].unflatten(0, example.patches)
    labelled, anywhere = (
        torch.multinomial(each, CELLS, True) for each in (weights @ example.truth, example.truth.sum(0))
    )
    affinity = (FOCUS * example.dino[torch.cat([labelled, anywhere])] @ example.dino.T).softmax(1)
    cells = nn.functional.normalize(affinity @ stretch(patches, *example.cells, "bilinear"), dim=1)
    logits = SCALE * scale * cells @ example.queries.T
    logits, labels = logits[:CELLS] - CENTRING * logits[CELLS:].mean(0), len(weights) - 1
    rest = logits[:, labels:].logsumexp(1, keepdim=True) - (0 if weights[-1] else 1e4)
    targets = nn.functional.normalize(example.truth[:, labelled].T * weights, p=1)
    return nn.functional.cross_entropy(torch.cat([logits[:, :labels], rest], 1), targets)
