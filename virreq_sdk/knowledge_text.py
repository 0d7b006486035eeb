"""The two ways to write a knowledge base as text, inline and YAML or JSON, read into plain lists and mappings."""

import re
from itertools import pairwise
from typing import Any

import yaml

from virreq_sdk.errors import InputError
from virreq_sdk.labels import MAX_SYNONYMS, Label
from virreq_sdk.yaml_text import compose, tidied

MAX_DEPTH = 16
MAX_ENTRIES = 50_000
TOO_BIG = f"a knowledge base has at most {MAX_DEPTH} levels and {MAX_ENTRIES} labels"

ESCAPE = r"\\[\[\],|*\\]"  # a backslash makes a mark part of the name
TOKEN = re.compile(rf"[\[\],\n]|(?=\S)(?:{ESCAPE}|[^\[\],\n])+")


class Located(str):
    """Text that remembers its line, for messages."""

    place = ""

    @classmethod
    def at(cls, text: str, place: str) -> "Located":
        located = cls(text)
        located.place = place
        return located


def place_of(text: object) -> str:
    return text.place if isinstance(text, Located) else ""


def parse_label(text: str) -> tuple[Label, bool]:
    """Read "sofa|couch*": the label, and whether it is marked as countable."""
    marks = _marks(text)
    if marks.count("|") > MAX_SYNONYMS:
        raise InputError(f"the label {text[:30]!r}... has more than {MAX_SYNONYMS} synonyms")
    cuts = [-1, *(bar.start() for bar in re.finditer(r"\|", marks)), len(text)]
    words, marked = [], False
    for before, end in pairwise(cuts):
        bare = marks[before + 1 : end].rstrip()
        marked |= bare.endswith("*")
        word = text[before + 1 : before + 1 + len(bare.removesuffix("*"))]
        words.append(re.sub(ESCAPE, lambda escape: escape[0][1], word))
    return Label(words[0], tuple(words[1:])), marked


def label_text(label: Label) -> str:
    """What `parse_label` reads back as this label."""
    return "|".join(re.sub(r"[\[\]|*\\]|,$", r"\\\g<0>", word) for word in (label.name, *label.synonyms))


def expanded(entry: str) -> list[Any]:
    """An entry of a list is one label, commas and all, unless it has parts in brackets. A last comma is spare."""
    marks = _marks(entry)
    if "[" in marks or "]" in marks:
        return parse_inline(entry)
    return [Located.at(entry[: len(marks.rstrip().removesuffix(","))], place_of(entry))]


def _marks(text: str) -> str:
    """The text with its escapes blotted out, so that every mark left in it counts."""
    return re.sub(ESCAPE, "__", text)


def parse_inline(text: str) -> list[Any]:
    """Read "car[wheel[rim], window], dog". A line break counts as a comma, and spare commas are passed over."""
    numbered = not place_of(text) and "\n" in text
    levels: list[list[Any]] = [[]]
    previous, line, line_start, count = ",", 1, 0, 0
    for match in TOKEN.finditer(text):
        token, fault = match[0], None
        place = f"line {line}: " if numbered else place_of(text)
        if token == "[":
            if previous in ",\n[]":
                fault = "'[' needs a label before it"
            elif len(levels) == MAX_DEPTH:
                fault = TOO_BIG
            else:
                levels.append([])
                levels[-2][-1] = {levels[-2][-1]: levels[-1]}
        elif token == "]":
            levels.pop()
            fault = None if levels else "']' closes nothing"
        elif token == "\n":
            line, line_start = line + 1, match.end()
        elif token != ",":
            levels[-1].append(Located.at(token, place))
            count += 1
            fault = "a comma is missing after ']'" if previous == "]" else TOO_BIG if count > MAX_ENTRIES else None
        if fault:
            quoted = text[line_start:].partition("\n")[0]
            raise InputError(f"{place}{fault}, at character {match.start() - line_start + 1} of {quoted!r:.80}")
        previous = token
    if len(levels) > 1:
        raise InputError(f"{place_of(text)}a ']' is missing at the end of {text!r:.80}")
    return levels[0]


def parse_sections(text: str) -> dict[Any, Any]:
    """The top-level mapping of YAML or JSON. Every scalar stays text, so `no` and `3` are labels like any other."""
    text = tidied(text)
    # A label takes up to three nodes, and a level up to two collections.
    root = compose(text, 3 * MAX_ENTRIES, 2 * MAX_DEPTH + 2, TOO_BIG)
    if not isinstance(root, yaml.MappingNode):
        raise InputError("expected a mapping with the keys 'things' and 'stuff'")
    pairs = [pair for entry in _plain(root, text.split("\n")) for pair in entry.items()]
    sections: dict[Any, Any] = {}
    for key, value in pairs:
        if key in sections:
            raise InputError(f"{key.place}the key {key!r} is repeated")
        sections[key] = value
    return sections


def _plain(node: yaml.Node, lines: list[str]) -> Any:
    """A mapping becomes a list of one-key mappings, so that a repeated key is not lost."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else _unfolded(node, lines)
    entries: list[Any] = []
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            merged = key.tag.endswith(":merge") and isinstance(value, yaml.CollectionNode)
            entries += _plain(value, lines) if merged else [{_text(key): _plain(value, lines)}]
        return entries
    for item in node.value:
        if isinstance(item, yaml.MappingNode):
            entries += _plain(item, lines)
        elif item.value or item.tag.endswith(":str"):  # a dash alone is a blank line
            entries.append(_text(item) if getattr(node, "flow_style", False) else _unfolded(item, lines))
    return entries


def _unfolded(node: yaml.Node, lines: list[str]) -> Located:
    """YAML joins bare lines with a space, which would make one label of two."""
    text = _text(node)
    if not getattr(node, "style", None):
        for number in range(node.start_mark.line, node.end_mark.line):
            if node.value and lines[number] and not re.search(r"[,\[\]]$", lines[number]):
                raise InputError(f"line {number + 2}: this continues the label above it: a ',', ':' or '-' is missing")
    return text


def _text(node: yaml.Node) -> Located:
    place = f"line {node.start_mark.line + 1}: "
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{place}expected a label, got a list or a mapping")
    return Located.at(node.value, place)
