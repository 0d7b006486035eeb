"""Labels: free text, kept as it was typed."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from virreq_sdk.errors import InputError

MAX_LABELS = 5000
MAX_LABEL_LENGTH = 200
MAX_SYNONYMS = 100
INVISIBLE = "\ufeff\u200b"  # a byte-order mark and a zero-width space, which come along with pasted text

LabelPath = tuple[str, ...]  # from the scene down; an instance and its own region count once


def checked_name(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"a label is text, not {type(text).__name__}: {text!r:.60}")
    name = str(text).strip().strip(INVISIBLE).strip()
    if not name:
        raise InputError("a label is empty")
    if len(name) > MAX_LABEL_LENGTH:
        raise InputError(f"the label {name[:30]!r}... is longer than {MAX_LABEL_LENGTH} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise InputError(f"the label {name!r} holds a control character or broken Unicode")
    return name


def spoken(name: str) -> str:
    """The words of a name, as a text encoder reads them: `Traffic_Light` is "traffic light"."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").lower().split()) or name


@dataclass(frozen=True)
class Label:
    """A name, and other words for the same thing. Results carry the name."""

    name: str
    synonyms: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        synonyms = [self.synonyms] if isinstance(self.synonyms, str) else self.synonyms
        object.__setattr__(self, "name", checked_name(self.name))
        object.__setattr__(self, "synonyms", tuple(map(checked_name, synonyms)))
        if len(self.synonyms) > MAX_SYNONYMS:
            raise InputError(f"the label {self.name!r} has more than {MAX_SYNONYMS} synonyms")

    @classmethod
    def of(cls, label: "str | Label") -> "Label":
        return label if isinstance(label, Label) else cls(label)

    @property
    def wordings(self) -> list[str]:
        return list(dict.fromkeys(map(spoken, (self.name, *self.synonyms))))


def checked_labels(labels: Iterable[str | Label]) -> list[Label]:
    """The labels of one request."""
    if isinstance(labels, (str, bytes)) or not isinstance(labels, Iterable):
        raise InputError(f"labels is a list, such as ['car', 'road'], not {labels!r:.60}")
    unique: dict[str, Label] = {}
    for label in map(Label.of, labels):
        add_unique(unique, label)
    if not unique:
        raise InputError("the list of labels is empty")
    return list(unique.values())


def add_unique(siblings: dict[str, Label], label: Label) -> None:
    """Add a label to those of one request, which are keyed by how they are spoken."""
    if twin := siblings.get(spoken(label.name)):
        also = f" (as {twin.name!r})" if twin.name != label.name else ""
        raise InputError(f"the label {label.name!r} is repeated{also}")
    if len(siblings) == MAX_LABELS:
        raise InputError(f"a request takes at most {MAX_LABELS} labels")
    siblings[spoken(label.name)] = label
