"""What was taught, in a bundle's folder."""

import hashlib
import zipfile
import zlib

from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import BundleError
from virreq_sdk.files import PathLike, new_folder
from virreq_sdk.models.clip_dino import GRAPH
from virreq_sdk.models.features import TEACHABLE_VERSION
from virreq_sdk.models.lessons import Lessons

FILE = "lessons.npz"


def _model(bundle: Bundle) -> str:
    """Names the features that lessons are sums of."""
    graph = bundle.manifest.files.get(bundle.graph(GRAPH).variants.get("fp32", ""))
    return hashlib.sha256(repr([TEACHABLE_VERSION, graph, bundle.manifest.type1.settings]).encode()).hexdigest()


def read_lessons(bundle: Bundle) -> Lessons:
    if not bundle.manifest.lessons:
        return Lessons()
    try:
        return Lessons.read(bundle.file(bundle.manifest.lessons), _model(bundle))
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BundleError(f"the lessons of the bundle {bundle.folder} cannot be used: {error}") from None


def save_bundle(bundle: Bundle, lessons: Lessons, out: PathLike) -> None:
    """Copy a bundle to a new folder, with these lessons in place of its own."""
    bundle = Bundle(bundle.folder)  # it may have gained embeddings since it was loaded
    manifest = bundle.manifest.model_copy(deep=True)
    manifest.files.pop(manifest.lessons or "", None)
    with new_folder(out) as folder:
        for name in manifest.files:
            bundle.copy_file(name, folder)
        if lessons.weights:
            data = lessons.to_bytes(_model(bundle))
            (folder / FILE).write_bytes(data)
            manifest.lessons, manifest.files[FILE] = FILE, hashlib.sha256(data).hexdigest()
        manifest.save(folder)
