"""Writing files so that a kill or a full disk leaves the old ones whole, and reading names from strangers."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from virreq_sdk.errors import InputError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("VIRREQ_CACHE") or platformdirs.user_cache_dir("virreq")).expanduser().absolute()


def _draft_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:12]}.draft")


def write_file(path: PathLike, data: bytes) -> None:
    """Replace a file in one step."""
    path = Path(path).resolve()
    draft = _draft_beside(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a draft folder that becomes `path` if the block succeeds. `path` must be absent or empty."""
    path = Path(path).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists: name a new or empty folder")
    draft = _draft_beside(path)
    draft.mkdir()
    try:
        yield draft
        if path.exists():
            path.rmdir()
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def inside(folder: Path, name: str) -> Path | None:
    """The path that a stored name means, or None if it leads out of the folder, through a link too."""
    if "\0" in name:
        return None
    path = (folder / name).resolve()
    return path if path.is_relative_to(folder.resolve()) else None


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
