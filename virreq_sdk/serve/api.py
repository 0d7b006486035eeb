"""The routes under /api. They are plain functions, which FastAPI runs in threads."""

import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import BaseModel, Field

from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.knowledge import Knowledge, parse_labels
from virreq_sdk.labels import Label, checked_labels
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE, Parser
from virreq_sdk.responder import ModelResponder
from virreq_sdk.serve import schemas
from virreq_sdk.serve.schemas import SceneView
from virreq_sdk.serve.service import Service
from virreq_sdk.tree import Scene

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FILE_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": _BINARY}}}
_TREE: dict[int | str, Any] = {200: {"description": "A saved tree.", "content": {"application/json": {}}}}
_PROBLEMS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    403: "The Host or Origin is not this server's.",
    404: "There is no such scene or node.",
    409: "A user's work would be lost.",
    413: "The upload is too large.",
    422: "An image, label, point or box cannot be used.",
    429: "There is no room for more until scenes are deleted.",
    503: "The server is busy. See Retry-After.",
}

router = APIRouter(
    prefix="/api", responses={code: {"model": schemas.Problem, "description": text} for code, text in _PROBLEMS.items()}
)


class Opening(BaseModel):
    name: str = Field(default="image", description="The image's name in trees and downloads. It is never opened.")
    things: str | None = Field(default=None, description="Countable labels.", examples=["car[wheel*, door], dog"])
    stuff: str | None = Field(default=None, description="Labels that are not counted.", examples=["road, sky"])
    preset: Literal["cpp", "ade20k"] | None = Field(default=None, description="Instead of things and stuff.")
    min_score: float = Field(default=MIN_SCORE, ge=0, le=1)
    min_area: int = Field(default=MIN_AREA, ge=0, le=1 << 31)
    strict: bool = False

    def knowledge(self) -> Knowledge | None:
        listed = self.things is not None or self.stuff is not None
        if self.preset and listed:
            raise InputError("give either a preset, or things and stuff")
        return Knowledge(self.things, self.stuff) if listed else Knowledge.load(self.preset) if self.preset else None

    def read(self, service: Service, upload: bytes) -> Scene:
        return service.read(upload, self.knowledge(), self.min_score, self.min_area, self.strict)


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _upload(request: Request) -> bytes:
    return await request.body()


Served = Annotated[Service, Depends(_service)]
Upload = Annotated[bytes, Depends(_upload)]
NodeId = Annotated[int, Path(description="0 is the scene.", examples=[0])]


def _json(data: object) -> Response:
    return Response(json.dumps(data), media_type="application/json")


@router.post("/parse", openapi_extra=_FILE_BODY, responses=_TREE, tags=["parse"])
def parse(service: Served, upload: Upload, opening: Annotated[Opening, Query()]) -> Response:
    """The whole tree of the image in the body. Nothing is kept."""
    if opening.knowledge() is None:
        raise InputError("say what to look for: either preset, or things and stuff")
    with service.workers:
        data = tree_file.to_dict(opening.read(service, upload))
    data["image"]["name"] = opening.name
    return _json(data)


@router.post("/scenes", status_code=201, openapi_extra=_FILE_BODY, tags=["scenes"])
def open_scene(service: Served, upload: Upload, opening: Annotated[Opening, Query()]) -> SceneView:
    """Keep the image in the body for further requests. With things, stuff or a preset, it is parsed first."""
    service.check_room()
    with service.workers:
        added = service.add(opening.read(service, upload), upload, opening.name)
    with service.holding(added.id) as session:
        return session.view(session.scene.children)


@router.get("/scenes", tags=["scenes"])
def list_scenes(service: Served) -> list[schemas.SceneSummary]:
    """Oldest first."""
    return [session.summary() for session in service.sessions]


@router.get("/scenes/{scene}", tags=["scenes"])
def get_scene(service: Served, scene: str) -> SceneView:
    with service.holding(scene) as session:
        return session.view()


@router.delete("/scenes/{scene}", status_code=204, tags=["scenes"])
def delete_scene(service: Served, scene: str) -> None:
    service.delete(scene)


@router.post("/scenes/{scene}/prepare", status_code=204, tags=["scenes"])
def prepare(service: Served, scene: str) -> None:
    """Compute now what the first click would wait for."""
    with service.asking(scene) as session:
        assert isinstance(session.scene.responder, ModelResponder)
        session.scene.responder.instance_features()


@router.post("/scenes/{scene}/nodes/{node}/decompose", tags=["requests"])
def decompose(service: Served, scene: str, node: NodeId, body: schemas.Decompose) -> SceneView:
    """Split a node into named regions."""
    labels = parse_labels(body.labels) if isinstance(body.labels, str) else checked_labels(body.labels)
    with service.asking(scene) as session:
        with session.history.step():
            regions = session.node(node).decompose(labels, body.others)
        return session.view(regions.values(), (label.name for label in labels if label.name not in regions))


@router.post("/scenes/{scene}/nodes/{node}/probe", tags=["requests"])
def probe(service: Served, scene: str, node: NodeId, body: schemas.Probe) -> SceneView:
    """Add the instance at a point, or in a box, to a node."""
    if (body.point is None) == (body.box is None):
        raise InputError("give either a point or a box")
    with service.asking(scene) as session:
        with session.history.step():
            parent = session.node(node)
            found = parent.probe(body.point, body.label) if body.point else parent.probe_box(body.box or (), body.label)
        return session.view([found])


@router.post("/scenes/{scene}/nodes/{node}/refine", tags=["requests"])
def refine(service: Served, scene: str, node: NodeId, body: schemas.Refine) -> SceneView:
    """Correct an instance with a box, or with points on and off it."""
    with service.asking(scene) as session:
        with session.history.step():
            instance = session.node(node)
            if len(instance.prompt.include + instance.prompt.exclude) >= schemas.MAX_POINTS:
                raise InputError(f"an instance takes about {schemas.MAX_POINTS} points: undo some, or start afresh")
            instance.refine(body.box, body.include, body.exclude)
        return session.view([instance])


@router.post("/scenes/{scene}/nodes/{node}/instances", tags=["requests"])
def find_instances(service: Served, scene: str, node: NodeId) -> SceneView:
    """Split a region into all its instances, as `parse` does."""
    with service.asking(scene) as session:
        region, responder = session.node(node), session.scene.responder
        if region.kind != "region" or region.children:
            raise InputError("only a region with nothing in it yet can be split into its instances")
        assert region.parent and isinstance(responder, ModelResponder)
        knowledge = Knowledge(things=[Label(region.label)])
        with session.history.step():
            Parser(responder, knowledge.version).split(region.parent, [(knowledge.things[0], region)])
        return session.view(region.children)


@router.patch("/scenes/{scene}/nodes/{node}", tags=["edits"])
def rename(service: Served, scene: str, node: NodeId, body: schemas.Rename) -> SceneView:
    with service.holding(scene) as session:
        with session.history.step():
            (renamed := session.node(node)).rename(body.label)
        return session.view([renamed])


@router.delete("/scenes/{scene}/nodes/{node}", tags=["edits"])
def remove(service: Served, scene: str, node: NodeId) -> SceneView:
    """Take a node out, with all below it."""
    with service.holding(scene) as session:
        with session.history.step():
            session.node(node).remove()
        return session.view()


@router.post("/scenes/{scene}/undo", tags=["edits"])
def undo(service: Served, scene: str) -> SceneView:
    """Take back the last request or edit, if there is one."""
    with service.holding(scene) as session:
        session.history.undo()
        return session.view()


@router.post("/scenes/{scene}/redo", tags=["edits"])
def redo(service: Served, scene: str) -> SceneView:
    with service.holding(scene) as session:
        session.history.redo()
        return session.view()


@router.get("/scenes/{scene}/tree", responses=_TREE, tags=["files"])
def get_tree(service: Served, scene: str) -> Response:
    """The file that `scene.save` writes."""
    with service.holding(scene) as session:
        session.photo()  # for the hash of its pixels
        return _json(tree_file.to_dict(session.scene))


@router.put("/scenes/{scene}/tree", openapi_extra=_FILE_BODY, tags=["files"])
def put_tree(service: Served, scene: str, upload: Upload) -> SceneView:
    """Go on from a saved tree of this scene's image."""
    service.check_room()
    with service.holding(scene) as session, service.workers:
        session.replace_tree(upload)
        return session.view()


@router.get(
    "/scenes/{scene}/coco",
    response_class=Response,
    responses={200: {"content": {"application/zip": _BINARY}}},
    tags=["files"],
)
def get_coco(service: Served, scene: str) -> Response:
    """The image and its COCO instances."""
    with service.holding(scene) as session, service.workers, service.scratch() as folder:
        return Response(session.coco(folder), media_type="application/zip")


@router.get(
    "/scenes/{scene}/image",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": _BINARY}}},
    tags=["files"],
)
def get_image(service: Served, scene: str, side: Annotated[int, Query(ge=16, le=8192)] = 4096) -> Response:
    """The upright image, with at most `side` pixels on its long side."""
    with service.holding(scene) as session, service.workers:
        return Response(session.preview(side), media_type="image/jpeg")


@router.put("/teaching", tags=["teaching"])
def teach(service: Served, body: schemas.Teach) -> schemas.Health:
    """Answer from now on with the loaded bundle as taught by these scenes. This replaces earlier teaching."""
    service.teach(body.scenes)
    return service.health()


@router.delete("/teaching", tags=["teaching"])
def forget(service: Served) -> schemas.Health:
    """Go back to the bundle as it was loaded."""
    service.forget()
    return service.health()


@router.post("/teaching/save", tags=["teaching"])
def save_taught(service: Served) -> schemas.Saved:
    """Save the taught bundle on the server, in a new folder inside the one that it was started with."""
    return schemas.Saved(folder=str(service.save_taught()))
