"""Visual recognition by request: name things or click on them, and get a tree of masks."""

from virreq_sdk.errors import BundleError, DeviceError, InputError, MissingExtraError, VirreqError, require

require("cv2", extra="cpu")

from virreq_sdk.knowledge import Knowledge  # noqa: E402
from virreq_sdk.labels import Label  # noqa: E402
from virreq_sdk.recognizer import Recognizer  # noqa: E402
from virreq_sdk.tree import Node, Scene  # noqa: E402

__all__ = [
    "BundleError",
    "DeviceError",
    "InputError",
    "Knowledge",
    "Label",
    "MissingExtraError",
    "Node",
    "Recognizer",
    "Scene",
    "VirreqError",
]
