"""A stranger's graph must not reach outside its bundle: an ONNX tensor can name any file as its "external data"."""

import re
from pathlib import Path

from virreq_sdk.bundle import Bundle

CONFINING = (1, 25)  # from this version on, ONNX Runtime keeps external data inside the graph's folder
# The key under which a tensor names its file, behind the last byte of its length. Protobuf allows a padded length.
EXTERNAL_DATA = re.compile(rb"location(?<=[\x08\x00]location)")


def self_contained(bundle: Bundle, name: str, precision: str) -> Path:
    """A graph's file, which is known to name no other."""
    path = bundle.graph_file(name, precision)
    if EXTERNAL_DATA.search(path.read_bytes()):
        raise bundle.damaged(f"{path.name} keeps weights in another file")
    return path


def for_onnxruntime(bundle: Bundle, name: str, precision: str) -> Path:
    """The search would slow every start, so it is left to the runtime where that does it."""
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= CONFINING:
        return bundle.graph_file(name, precision)
    return self_contained(bundle, name, precision)
