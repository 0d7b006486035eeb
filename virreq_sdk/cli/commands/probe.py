"""`virreq probe`."""

from typing import Annotated

import typer

from virreq_sdk.cli import complain, options
from virreq_sdk.cli.results import Result
from virreq_sdk.cli.sources import chosen_nodes, open_scene
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import checked_point
from virreq_sdk.knowledge_text import parse_label
from virreq_sdk.recognizer import Recognizer


def probe(
    source: options.SourceArgument,
    points: Annotated[list[str], typer.Argument(metavar="X,Y...", help="Pixels from the top left, such as 412,300.")],
    label: Annotated[str | None, typer.Option(help="What is there: a shirt, or the person in it.")] = None,
    node: Annotated[str | None, typer.Option(help="Where to look in a saved tree: an id, or a path.")] = None,
    image: options.ImageOption = None,
    out: options.SaveOption = None,
    picture: options.PictureOption = True,
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Find the instance at each point of an image, or add it to a saved tree."""
    wanted = None if label is None else parse_label(label)[0]
    scene = open_scene(source, image)
    nodes = chosen_nodes(scene, node)
    clicks = []
    for x, y in _pairs(points):
        point = checked_point((x, y), scene.box)
        if not (parent := next((each for each in nodes if each.shape.holds(point)), None)):
            raise InputError(f"the point {point} is outside the node {node!r}: move it, or leave out --node")
        clicks.append((parent, point))
    result = Result.at(source, out, picture)
    result.check()

    Recognizer.load(bundle, device, threads, effort).adopt(scene)
    for parent, point in clicks:
        if parent.probe(point, wanted) is None:
            complain(f"no instance at {point}")
    result.deliver(scene, as_json)


def _pairs(arguments: list[str]) -> list[tuple[float, float]]:
    """Commas and spaces both part the numbers."""
    text = " ".join(arguments)
    try:
        numbers = list(map(float, text.replace(",", " ").split()))
        if pairs := list(zip(numbers[::2], numbers[1::2], strict=True)):
            return pairs
    except ValueError:
        pass
    raise InputError(f"a point is two numbers, such as 412,300, not {text!r:.60}")
