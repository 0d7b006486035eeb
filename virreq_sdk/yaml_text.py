"""YAML as people write and paste it, with bounds on what its aliases can make of it."""

import json
import re

import yaml

from virreq_sdk.errors import InputError
from virreq_sdk.files import MAX_TEXT_BYTES

SURROGATE_PAIR = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)
PASTED_SPACE = re.compile("^[ \xa0]+|(?<=[:-])\xa0", re.MULTILINE)  # web pages indent with no-break spaces


def tidied(text: str) -> str:
    """The same lines, without the invisible differences that YAML would stumble over."""
    # JSON is YAML, but for escaping a character beyond U+FFFF as two halves, and for tabs outside its braces.
    text = SURROGATE_PAIR.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)
    text = PASTED_SPACE.sub(lambda match: " " * len(match[0]), text)
    return "\n".join(line.rstrip(" \t") for line in re.split("\r\n|[\n\r\x85\u2028\u2029]", text))


def compose(text: str, max_nodes: int, max_depth: int, too_big: str) -> yaml.Node | None:
    """The nodes of tidied text. The bounds hold with every alias written out, and `too_big` words them."""
    try:
        _check_extent(text, max_nodes, max_depth, too_big)
        root: yaml.Node | None = yaml.compose(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = filter(None, [error.context_mark, error.problem_mark])
        numbers = dict.fromkeys(str(min(mark.line + 1, text.rstrip().count("\n") + 1)) for mark in marks)
        raise InputError(f"line {' to '.join(numbers)}: {error.problem}: check commas, colons and indents") from None
    except yaml.YAMLError:
        raise InputError("it holds control characters: save it as plain text") from None
    return root


def _check_extent(text: str, max_nodes: int, max_depth: int, too_big: str) -> None:
    """Measure before anything is built, since aliases can multiply a file without bound."""
    nodes = letters = 0
    opened: list[tuple[str | None, int, int]] = []
    deepest = [0]  # the greatest depth that was reached in each open collection
    extents: dict[str | None, tuple[int, int, int]] = {}  # by anchor: nodes, letters and depth
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            (anchor, nodes_before, letters_before), depth = opened.pop(), deepest.pop()
            extents[anchor] = nodes - nodes_before, letters - letters_before, depth - len(opened)
            deepest[-1] = max(deepest[-1], depth)
            continue
        extent = 1, 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes, letters))
            deepest.append(0)
            extents[event.anchor] = max_nodes, 0, 0  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.ScalarEvent):
            extent = extents[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            extent = extents.get(event.anchor, extent)
        nodes, letters, deepest[-1] = nodes + extent[0], letters + extent[1], max(deepest[-1], len(opened) + extent[2])
        if nodes > max_nodes or deepest[-1] > max_depth or letters > MAX_TEXT_BYTES:
            assert event.start_mark
            too_long = f"with its aliases written out, a file has at most {MAX_TEXT_BYTES:,} letters"
            raise InputError(f"line {event.start_mark.line + 1}: {too_long if letters > MAX_TEXT_BYTES else too_big}")
