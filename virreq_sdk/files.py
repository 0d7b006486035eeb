"""Writing files so that a kill or a full disk leaves the old ones whole, and reading names from strangers."""

import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from virreq_sdk.errors import InputError, MissingFileError

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 2_000_000  # of a file that people write: labels, a knowledge base, settings
_DRAFT_STEM = 40  # characters of a name that its draft repeats, so that a long one leaves room


def cache_folder() -> Path:
    return Path(os.environ.get("VIRREQ_CACHE") or platformdirs.user_cache_dir("virreq")).expanduser().absolute()


def existing_file(path: PathLike) -> Path:
    if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises on a name that is too long
        if os.path.exists(path):  # noqa: PTH110
            raise InputError(f"{path} is a folder or a device, not a file")
        raise MissingFileError(f"{path} does not exist: check the path")
    return Path(path)


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A user's text file: UTF-8, or UTF-16 as Windows saves it, with any line ends and byte-order mark."""
    if existing_file(path).stat().st_size > max_bytes:
        raise InputError(f"{path} is too large: such a file has at most {max_bytes:,} bytes")
    data = Path(path).read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text: save the file as UTF-8") from None


def read_list(path: PathLike) -> str:
    """A text file with an entry on each line. Comments, which are lines such as `# Vehicles`, are left blank."""
    return re.sub(r"(?m)^[ \t]*#+([ \t].*)?$", "", read_text(path))


def same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _draft_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:_DRAFT_STEM]}.{uuid.uuid4().hex[:12]}.draft")


def remove_drafts(files: Iterable[Path]) -> None:
    """A process that was killed while it wrote one of these files has left a hidden draft beside it."""
    stems: dict[Path, set[str]] = {}
    for path in files:
        stems.setdefault(path.parent, set()).add(path.name[:_DRAFT_STEM])
    for folder, names in stems.items():
        for draft in folder.glob(".*.draft"):
            if (match := re.fullmatch(r"\.(.+)\.[0-9a-f]{12}\.draft", draft.name)) and match[1] in names:
                draft.unlink(missing_ok=True)


def write_file(path: PathLike, data: bytes) -> None:
    """Replace a file in one step."""
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device: name a file to write")
    draft = _draft_beside(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # the draft's name would mean nothing
    finally:
        with suppress(OSError):
            draft.unlink()


def check_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists: name a new or empty folder")
    if path.resolve() == Path.cwd() or os.path.ismount(path):  # neither can be replaced by a draft
        raise InputError(f"{path} is the current folder or a mount point: name a new folder inside it")


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a draft folder that becomes `path` if the block succeeds. `path` must be absent or empty."""
    path = Path(path).resolve()
    check_free(path)
    draft = _draft_beside(path)
    draft.mkdir()
    try:
        yield draft
        if path.exists():  # the user's empty folder: a private one stays private
            shutil.copymode(path, draft)
            path.rmdir()
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def inside(folder: Path, name: str) -> Path | None:
    """The path that a stored name means, or None if it leads out of the folder, through a link too."""
    if Path(name).anchor:  # not even looked at: on Windows it may name another machine
        return None
    try:
        path = (folder / name).resolve()
        path.exists()
    except (OSError, RuntimeError, ValueError):  # too long, a loop of links, or no name at all
        return None
    return path if path.is_relative_to(folder.resolve()) else None


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
