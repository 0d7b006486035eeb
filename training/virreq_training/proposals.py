"""SAN's training: each label's mask is matched to one proposal, and all other proposals are "no object"."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, grid_sample, softplus

from virreq_sdk.arrays import Floats
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import Label
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.models import san as family
from virreq_sdk.models.base import Question
from virreq_sdk.partition import Scores
from virreq_sdk.tree import Node, Scene
from virreq_training.augment import View
from virreq_training.data import asked_labels
from virreq_training.recipe import SanLoss
from virreq_training.regions import Ask, TypeITask
from virreq_training.san import Proposals, San, SanConfig, soft_masks
from virreq_training.task import Run, Total
from virreq_training.text import embed

WEIGHTS = {"class": 2, "mask": 5, "dice": 5}  # in the losses, and in the cost of a match
NO_OBJECT_WEIGHT = 0.1
READOUTS = 2  # the last blocks, which are matched and trained apart
OVERSAMPLING, UNCERTAIN_SHARE = 3, 0.75

Outputs = tuple[Proposals, Tensor]  # and the labels' embeddings


class MaskTargets(NamedTuple):
    labels: Tensor  # (masks,)
    masks: Tensor  # (masks, rows, columns) bool
    rivals: Tensor  # (labels + 1,) bool: those that this image's annotator was asked, and "no object"


class ProposalTask(TypeITask[MaskTargets]):
    """Masks may overlap, so a thing and its parts train together."""

    def __init__(self, config: SanConfig, settings: SanLoss, knowledge: Knowledge) -> None:
        super().__init__(knowledge, config.text)
        self.config, self.settings = config, settings

    def suits(self, tree: Scene, view: View) -> bool:
        return True

    def targets(self, tree: Scene, view: View, random: np.random.Generator) -> MaskTargets:
        stride, found = self.settings.stride, dict[int, Mask]()
        rivals = torch.zeros(len(self.lexicon) + 1, dtype=torch.bool)
        for node in tree.walk():
            known = {label: channel - 1 for label, channel in self._known(node, asked_labels(node)).items()}
            rivals[[*known.values(), -1]] = True
            for child in node.children:
                if child.label in known and not child.in_own_region and (mask := view.mask(child.shape, stride)):
                    found[known[child.label]] = found.get(known[child.label], EMPTY) | mask
        masks = np.zeros((len(found), view.crop.height // stride, view.crop.width // stride), bool)
        for canvas, mask in zip(masks, found.values(), strict=True):
            canvas[mask.box.slices()] = mask.pixels()
        return MaskTargets(torch.tensor(list(found), dtype=torch.long), torch.from_numpy(masks), rivals)

    def forward(self, network: San, images: Tensor, embeddings: Tensor) -> Outputs:
        return network(images, READOUTS), embeddings

    def losses(self, outputs: Outputs, targets: Sequence[MaskTargets], total: Total) -> dict[str, Tensor]:
        proposals, embeddings = outputs
        barred = torch.where(torch.stack([each.rivals for each in targets]), 0.0, -torch.inf)
        logits = proposals.logits(embeddings) + barred[:, None]
        nothing, points = len(self.lexicon), self.settings.points
        answers = torch.full(logits.shape[:2], nothing, device=logits.device)
        matched, true = [], []
        for image, target in enumerate(targets):
            for own in torch.arange(logits.shape[1], device=logits.device).chunk(READOUTS):
                truth = target.masks.float()
                rows, columns = match(logits[image, own], proposals.masks[image, own], target.labels, truth, points)
                answers[image, own[rows]] = target.labels[columns]
                matched.append(proposals.masks[image, own[rows]])
                true.append(truth[columns])
        weights = torch.where(answers == nothing, NO_OBJECT_WEIGHT, 1.0)
        found, wanted = _where_uncertain(torch.cat(matched), torch.cat(true), points)
        shares = found.sigmoid()
        sums = {
            "class": (cross_entropy(logits.mT, answers, reduction="none") * weights).sum(),
            "mask": binary_cross_entropy_with_logits(found, wanted, reduction="sum") / points,
            "dice": _dice((shares * wanted).sum(1), shares.sum(1) + wanted.sum(1)).sum(),
        }
        counts = total(logits.new_tensor([float(weights.sum()), len(found), len(found)]))
        counts = counts.where(counts > 0, 1) / READOUTS  # the readouts' losses add up
        return {name: WEIGHTS[name] * each / count for (name, each), count in zip(sums.items(), counts, strict=True)}

    def asker(self, run: Run, photo: Photo) -> Ask:
        settings = family.Settings.of(self.config.sizing, self.knowledge)
        proposals, _ = run(settings.pixels(photo))
        masks, vectors, nothing = (each[0, -self.config.queries :] for each in proposals)
        features = family.Features(photo.box, *(each.cpu().numpy() for each in (soft_masks(masks), vectors, nothing)))
        table = dict(zip(self.lexicon.every, embed(self.lexicon.every, self.config.text).numpy(), strict=True))

        def texts(wordings: Sequence[str]) -> Floats:
            return np.stack([table[wording] for wording in wordings])

        def ask(node: Node, names: Sequence[str]) -> Scores:
            question = Question(list(map(Label, names)), node.path, node.shape, others=True)
            return family.Request(features, question, settings, texts).scores()

        return ask


@torch.no_grad()
def match(logits: Tensor, masks: Tensor, labels: Tensor, truth: Tensor, points: int) -> tuple[list[int], list[int]]:
    """The cheapest pairs of proposals and true masks, judged on random points that all masks share."""
    places = torch.rand(1, points, 2, device=masks.device)
    found, wanted = (_sampled(each, places.expand(len(each), -1, -1)) for each in (masks, truth))
    shares = found.sigmoid()
    cost = (
        WEIGHTS["class"] * -logits.softmax(1)[:, labels]
        + WEIGHTS["mask"] * (softplus(found).sum(1, keepdim=True) - found @ wanted.T) / points
        + WEIGHTS["dice"] * _dice(shares @ wanted.T, shares.sum(1, keepdim=True) + wanted.sum(1))
    )
    # A diverged run should reach the loop's check of the losses, which says what to do.
    rows, columns = linear_sum_assignment(cost.nan_to_num().cpu().numpy())
    return rows.tolist(), columns.tolist()


def _where_uncertain(masks: Tensor, truth: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """Both at points of each mask's own, most of which lie where its logits are near 0."""
    with torch.no_grad():
        tried = torch.rand(len(masks), OVERSAMPLING * points, 2, device=masks.device)
        unsure = _sampled(masks, tried).abs().topk(int(UNCERTAIN_SHARE * points), largest=False, sorted=False).indices
        fresh = torch.rand(len(masks), points - unsure.shape[1], 2, device=masks.device)
        places = torch.cat([tried.take_along_dim(unsure[..., None], 1), fresh], 1)
    return _sampled(masks, places), _sampled(truth, places)


def _sampled(masks: Tensor, places: Tensor) -> Tensor:
    """(masks, points) values at (masks, points, 2) places from 0 to 1."""
    return grid_sample(masks[:, None], 2 * places[:, None] - 1, padding_mode="border", align_corners=False)[:, 0, 0]


def _dice(shared: Tensor, both: Tensor) -> Tensor:
    return 1 - (2 * shared + 1) / (both + 1)
