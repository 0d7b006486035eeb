"""The paper's Type-I family. An image is encoded once, and a label's map is its query times the cells' features."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import product
from operator import or_
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from virreq_sdk.arrays import Floats, Pixels
from virreq_sdk.backends import Tensor
from virreq_sdk.geometry import Box, Size
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label
from virreq_sdk.models.base import Question, TypeI
from virreq_sdk.models.cells import around, leading_scores, stretched
from virreq_sdk.partition import Scores
from virreq_sdk.sizing import MIN_SIDE, SIDE_MULTIPLE, Sizing

IMAGE_GRAPH, QUERY_GRAPH, SCORE_GRAPH = "segformer.image", "segformer.queries", "segformer.scores"
MAX_QUERIES = 256  # in one run of a graph
CACHED_CELLS = 1 << 24  # 64 MB of maps for a scene


class Windows(BaseModel):
    """A larger input is seen through square windows, and the logits are averaged where they overlap."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    side: int = Field(default=1024, ge=MIN_SIDE, multiple_of=SIDE_MULTIPLE)
    step: int = Field(default=768, ge=SIDE_MULTIPLE, multiple_of=SIDE_MULTIPLE)

    @model_validator(mode="after")
    def _leave_no_gaps(self) -> "Windows":
        if self.step > self.side:
            raise ValueError("the windows' step is at most their side")
        return self

    def over(self, size: Size) -> list[Box]:
        """The last window of a row or column is moved back, so that it ends with the input."""
        columns, rows = ([*range(0, side - self.side, self.step), max(0, side - self.side)] for side in size)
        return [Box(x, y, x + self.side, y + self.side) & Box(0, 0, *size) for y, x in product(rows, columns)]


class Settings(BaseModel):
    stride: Literal[4, 8, 16]
    sizing: Sizing
    windows: Windows | None

    def inputs(self, photo: Photo) -> dict[Box, Pixels]:
        """The image graph's inputs, by the cells that each one covers."""
        whole = Box(0, 0, *stretched(self.sizing, photo.box.size))
        pixels = photo.resized(whole.size)
        return {
            Box(*(edge // self.stride for edge in box)): np.ascontiguousarray(pixels[box.slices()])
            for box in (self.windows.over(whole.size) if self.windows else [whole])
        }


@dataclass(frozen=True)
class Features:
    image: Box
    cells: Box  # the whole feature map
    windows: list[tuple[Box, dict[str, Tensor]]]  # each one's cells, and the image graph's outputs
    # Every car is asked for the same parts, so recent maps are kept. Requests on a scene run one at a time.
    maps: dict[str, Floats] = field(default_factory=dict)


class SegFormer(TypeI[Features]):
    @cached_property
    def settings(self) -> Settings:
        return self.read_settings(Settings)

    def encode(self, photo: Photo, window: Box) -> Features:
        inputs = self.settings.inputs(photo)
        windows = [(cells, self.backend.run(IMAGE_GRAPH, pixels=pixels)) for cells, pixels in inputs.items()]
        return Features(photo.box, reduce(or_, inputs), windows)

    def scores(self, handle: Features, question: Question) -> Scores:
        cells, window = around(question.within.box, handle.image, handle.cells)
        others, labels = np.zeros(cells.shape, np.float32) if question.others else None, list(question.labels)
        return leading_scores(
            others, len(labels), lambda some: self._label_maps(handle, labels[some], cells), MAX_QUERIES, window
        )

    def evidence(self, handle: Features, question: Question) -> Scores:
        """The logit of "others" is 0, so a label's own is its log-odds against them."""
        cells, window = around(question.within.box, handle.image, handle.cells)
        maps = np.stack(self._label_maps(handle, list(question.labels), cells))
        return Scores(maps, tuple(range(len(maps))), window)

    def _label_maps(self, handle: Features, labels: list[Label], cells: Box) -> list[Floats]:
        """A label scores as the best of its wordings: a mean of embeddings would be a text that was never trained."""
        wordings = [label.wordings for label in labels]
        wanted = dict.fromkeys(wording for group in wordings for wording in group)
        maps = {prompt: handle.maps.pop(prompt) for prompt in wanted if prompt in handle.maps}
        new = [prompt for prompt in wanted if prompt not in maps]
        for batch in (new[start : start + MAX_QUERIES] for start in range(0, len(new), MAX_QUERIES)):
            maps |= zip(batch, self._logits(handle, batch), strict=True)
        handle.maps.update(maps)
        for prompt in list(handle.maps)[: -max(1, CACHED_CELLS // handle.cells.area)]:
            del handle.maps[prompt]
        return [np.maximum.reduce([maps[wording][cells.slices()] for wording in group]) for group in wordings]

    def _logits(self, handle: Features, prompts: list[str]) -> list[Floats]:
        queries = self.backend.run(QUERY_GRAPH, embeddings=self.texts.embed(prompts))
        total, count = (
            np.zeros((len(prompts), *handle.cells.shape), np.float32),
            np.zeros(handle.cells.shape, np.float32),
        )
        for box, features in handle.windows:
            logits = np.asarray(self.backend.run(SCORE_GRAPH, **features, **queries)["logits"])
            total[(slice(None), *box.slices())] += logits.reshape(-1, *box.shape)
            count[box.slices()] += 1
        return [each / count for each in total]  # arrays of their own, so that the cache can let go of one


FAMILY = SegFormer
