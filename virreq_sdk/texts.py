"""Text embeddings: precomputed in the bundle, or made by its text graph and then remembered."""

import hashlib
import io
import threading
import zipfile
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from filelock import FileLock
from tokenizers import Tokenizer

from virreq_sdk.arrays import Array, Floats
from virreq_sdk.backends import Backend
from virreq_sdk.bundle import Bundle, Shape
from virreq_sdk.errors import InputError
from virreq_sdk.files import write_file

MAX_TOKENS = 77  # CLIP's
MAX_BATCH = 64  # sentences in one run of CLIP's graph
MAX_REMEMBERED = 30_000  # 100 MB; a server may be asked for new labels without end


def unit(vectors: Floats) -> Floats:
    lengths: Floats = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / lengths


class Texts:
    """The embeddings of one text encoder."""

    def __init__(self, backend: Backend, encoder: str) -> None:
        self._backend = backend
        self._encoder = encoder
        self._entry = backend.bundle.manifest.text_encoders[encoder]
        self._stored = _read(backend.bundle, encoder)
        self._remembered: dict[str, Floats] = {}
        self._lock = threading.Lock()

    def embed(self, prompts: Sequence[str]) -> Floats:
        """(prompts, width) float32 unit vectors."""
        known = {prompt: self._stored.get(prompt, self._remembered.get(prompt)) for prompt in prompts}
        vectors = {prompt: vector for prompt, vector in known.items() if vector is not None}
        if len(vectors) < len(known):
            vectors |= self._remember([prompt for prompt in known if prompt not in vectors])
        return np.stack([vectors[prompt] for prompt in prompts])

    def store(self, prompts: Iterable[str]) -> int:
        """Add prompts to the bundle on disk. Returns how many were new to it."""
        if not (new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._stored]):
            return 0
        vectors = dict(zip(new, self.embed(new), strict=True))
        folder = self._backend.bundle.folder
        with FileLock(folder / ".lock"):
            _write(Bundle(folder), self._encoder, vectors)  # opened anew, since another process may have added its own
        self._stored = self._stored | vectors
        return len(new)

    def _remember(self, prompts: list[str]) -> dict[str, Floats]:
        with self._lock:
            vectors = {prompt: self._remembered[prompt] for prompt in prompts if prompt in self._remembered}
            # Batches of like length waste little on padding.
            if new := sorted((prompt for prompt in prompts if prompt not in vectors), key=len):
                vectors |= zip(new, self._encode(new), strict=True)
            if len(self._remembered) > MAX_REMEMBERED:
                self._remembered = {}
            self._remembered |= vectors
            return vectors

    def _encode(self, prompts: list[str]) -> Floats:
        if not self._entry.graph:
            raise InputError(f"the bundle has no embedding for {prompts[0]!r} and no text graph to make one")
        sentences = [template.replace("{}", prompt) for prompt in prompts for template in self._entry.templates]
        batches = (sentences[start : start + self._bounds[0]] for start in range(0, len(sentences), self._bounds[0]))
        outputs = [self._backend.run(self._entry.graph, tokens=self._tokens(batch)) for batch in batches]
        vectors = unit(np.concatenate([np.asarray(output["embeddings"]) for output in outputs]))
        return unit(vectors.reshape(len(prompts), -1, vectors.shape[1]).mean(axis=1))

    def _tokens(self, sentences: list[str]) -> Array:
        encodings = [self._tokenizer.encode(sentence).ids for sentence in sentences]
        tokens = np.zeros((len(sentences), max(map(len, encodings))), np.int32)
        for row, ids in zip(tokens, encodings, strict=True):
            row[: len(ids)] = ids
        return self._token_vectors[tokens].astype(np.float32) if self._entry.token_vectors else tokens

    @cached_property
    def _bounds(self) -> Shape:
        """The most sentences, and tokens in each, that the graph takes."""
        shapes = self._backend.bundle.graph(self._entry.graph or "a text graph").inputs.get("tokens")
        if not shapes or len(shapes.max) < 2 or min(shapes.max) < 1:
            raise self._backend.bundle.damaged(f"{self._entry.graph} has no shape for its tokens")
        return shapes.max

    @cached_property
    def _token_vectors(self) -> Array:
        path = self._backend.bundle.file(self._entry.token_vectors or "")
        try:
            vectors: Array = np.lib.format.open_memmap(path, "r")
        except ValueError:
            raise self._backend.bundle.damaged(f"{path.name} holds no token vectors") from None
        shape = (self._tokenizer.get_vocab_size(), self._bounds[-1])
        if vectors.shape != shape or vectors.dtype.kind != "f":
            raise self._backend.bundle.damaged(f"{path.name} holds no token vectors of shape {shape}")
        return vectors

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        path = self._backend.bundle.file(self._entry.tokenizer or "a tokenizer")
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise self._backend.bundle.damaged(f"{path.name} is no tokenizer: {error}") from None
        tokenizer.enable_truncation(self._bounds[1])
        return tokenizer


def _read(bundle: Bundle, encoder: str) -> dict[str, Floats]:
    if not (name := bundle.manifest.text_encoders[encoder].embeddings):
        return {}
    try:
        with np.load(bundle.file(name), allow_pickle=False) as stored:
            return dict(zip(stored["prompts"].tolist(), stored["vectors"], strict=True))
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):  # NumPy's words would advise unpickling
        raise bundle.damaged(f"{name} holds no embeddings") from None


def _write(bundle: Bundle, encoder: str, new: dict[str, Floats]) -> None:
    """The new file gets a new name, so the bundle is whole before and after the manifest is replaced."""
    manifest, entry = bundle.manifest, bundle.manifest.text_encoders[encoder]
    old = entry.embeddings
    vectors = new | _read(bundle, encoder)
    buffer = io.BytesIO()
    np.savez(buffer, prompts=np.array(list(vectors)), vectors=np.stack(list(vectors.values())))
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()
    entry.embeddings = f"embeddings.{digest[:12]}.npz"
    write_file(bundle.place(entry.embeddings), buffer.getvalue())
    manifest.files.pop(old or "", None)
    manifest.files[entry.embeddings] = digest
    manifest.save(bundle.folder)
    if old and old != entry.embeddings:
        (bundle.folder / old).unlink()
