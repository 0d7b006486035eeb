"""The bodies of requests and answers, from which the OpenAPI description is made."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from virreq_sdk.labels import MAX_LABELS
from virreq_sdk.tree import Kind, Origin

MAX_POINTS = 64

XY = tuple[float, float]
Corners = tuple[float, float, float, float]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Decompose(_Body):
    labels: list[str] | str = Field(description='A list, or text such as "road, sofa|couch".', examples=["car, road"])
    others: bool = Field(default=True, description="Let pixels that fit no label stay without one.")


class Probe(_Body):
    """Either a point or a box."""

    point: XY | None = Field(default=None, description="x, y", examples=[(20, 20)])
    box: Corners | None = Field(default=None, description="x0, y0, x1, y1")
    label: str | None = None


class Refine(_Body):
    box: Corners | None = Field(default=None, description="x0, y0, x1, y1")
    include: list[XY] = Field(default=[], max_length=MAX_POINTS)
    exclude: list[XY] = Field(default=[], max_length=MAX_POINTS)


class Rename(_Body):
    label: str


class Teach(_Body):
    scenes: list[str] | None = Field(default=None, max_length=MAX_LABELS, description="Default: all corrected scenes.")


class RunLengths(BaseModel):
    """COCO's compressed form, which `pycocotools.mask.decode` reads."""

    size: tuple[int, int] = Field(description="height, width")
    counts: str


class NodeView(BaseModel):
    id: int
    parent: int = Field(description="0 is the scene.")
    label: str
    path: list[str]
    kind: Kind
    origin: Origin
    score: float | None
    area: int
    box: tuple[int, int, int, int]
    mask: RunLengths
    anchor: tuple[int, int] = Field(description="A place for a tag, deep inside the mask.")
    colour: str
    include: list[tuple[int, int]]
    exclude: list[tuple[int, int]]


class SceneSummary(BaseModel):
    id: str
    name: str
    width: int
    height: int
    edited: bool = Field(description="Whether it holds a user's work.")
    taught: bool = Field(description="Whether the recognizer in use was taught from it.")


class SceneView(SceneSummary):
    nodes: list[NodeView] = Field(description="All but the scene itself, parents first.")
    found: list[int] = Field(description="The nodes that answer this request.")
    missing: list[str] = Field(description="The labels that this request did not find.")
    can_undo: bool
    can_redo: bool


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    device: str
    untrained: bool
    taught_from: int = Field(description="The number of scenes.")


class Saved(BaseModel):
    folder: str


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy, in one line.")
