"""The two ways to write a knowledge base as text, inline and YAML or JSON, read into plain lists and mappings."""

import re
from pathlib import Path
from typing import Any

import yaml

from virreq_sdk.errors import InputError

MAX_DEPTH = 16
MAX_ENTRIES = 50_000
MAX_FILE_BYTES = 2_000_000


class Located(str):
    """Text that remembers its line, for messages."""

    place = ""

    @classmethod
    def at(cls, text: str, place: str) -> "Located":
        located = cls(text)
        located.place = place
        return located


def parse_inline(text: str) -> list[Any]:
    """Read "car[wheel[rim], window], dog". A line break counts as a comma, and spare commas are passed over."""
    place = text.place if isinstance(text, Located) else ""
    levels: list[list[Any]] = [[]]
    previous = ","
    for match in re.finditer(r"[\[\],\n]|[^\[\],\s][^\[\],\n]*", text):
        token, fault = match[0], None
        if token == "[":
            if previous in ",\n[]":
                fault = "'[' needs a label before it"
            elif len(levels) == MAX_DEPTH:
                fault = f"a knowledge base has at most {MAX_DEPTH} levels"
            else:
                levels.append([])
                levels[-2][-1] = {levels[-2][-1]: levels[-1]}
        elif token == "]":
            levels.pop()
            fault = None if levels else "']' closes nothing"
        elif token not in ",\n":
            levels[-1].append(Located.at(token, place))
            fault = "a comma is missing after ']'" if previous == "]" else None
        if fault:
            raise InputError(f"{place}{fault}, at character {match.start() + 1} of {text!r:.80}")
        previous = token
    if len(levels) > 1:
        raise InputError(f"{place}a ']' is missing at the end of {text!r:.80}")
    return levels[0]


def read_sections(path: Path) -> dict[Any, Any]:
    """The top-level mapping of a file. Every scalar stays text, so `no` and `3` are labels like any other."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"a knowledge file has at most {MAX_FILE_BYTES} bytes")
    data = path.read_bytes()
    if path.suffix.lower() == ".json":
        data = data.replace(b"\t", b" ")  # JSON is YAML, but for indenting with tabs
    try:
        root = yaml.compose(data, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError("expected a mapping with the keys 'things' and 'stuff'")
        pairs = [next(iter(pair.items())) for pair in _plain(root, {})]
    except yaml.MarkedYAMLError as error:
        raise InputError(f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError("not readable as text: save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"a knowledge base has at most {MAX_DEPTH} levels") from None
    sections: dict[Any, Any] = {}
    for key, value in pairs:
        if key in sections:
            raise InputError(f"{key.place}the key {key!r} is repeated")
        sections[key] = value
    return sections


def _plain(node: yaml.Node, seen: dict[yaml.Node, Any]) -> Any:
    """A mapping becomes a list of one-key mappings, so that a repeated key is not lost. Aliases share their value."""
    if isinstance(node, yaml.ScalarNode):
        return _text(node)
    if node not in seen:
        if isinstance(node, yaml.MappingNode):
            seen[node] = [
                {_text(key): None if value.tag.endswith(":null") else _plain(value, seen)} for key, value in node.value
            ]
        else:
            seen[node] = [entry for item in node.value for entry in _listed(item, seen)]
            if len(seen[node]) > MAX_ENTRIES:
                raise InputError(f"a knowledge base has at most {MAX_ENTRIES} labels")
    return seen[node]


def _listed(item: yaml.Node, seen: dict[yaml.Node, Any]) -> Any:
    return _plain(item, seen) if isinstance(item, yaml.MappingNode) else [_text(item)]


def _text(node: yaml.Node) -> Located:
    place = f"line {node.start_mark.line + 1}: "
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{place}expected a label, got a list or a mapping")
    # JSON escapes a character beyond U+FFFF as two halves, which YAML leaves apart.
    return Located.at(node.value.encode("utf-16", "surrogatepass").decode("utf-16"), place)
