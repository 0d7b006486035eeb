"""Bundles from the Hugging Face Hub."""

import re
from pathlib import Path
from urllib.parse import quote

from virreq_sdk.bundle import MANIFEST, Bundle
from virreq_sdk.default_bundle import default_bundle
from virreq_sdk.errors import BundleError, require
from virreq_sdk.files import PathLike, cache_folder

_REPOSITORY = re.compile(r"(?P<scheme>hf://)?(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)


def bundle_folder(bundle: PathLike | None) -> Path:
    """The folder of the default bundle, of a local one, or of "owner/name[@revision]", which is downloaded."""
    if bundle is None or bundle == "default":
        return default_bundle()
    named = _REPOSITORY.fullmatch(bundle) if isinstance(bundle, str) else None
    # With a folder of the owner's name at hand, this is a path, perhaps mistyped, and not a stranger's repository.
    if not named or (not named["scheme"] and Path(named["owner"]).exists()):
        return Path(bundle)
    return _download(named["id"], named["revision"] or "main")


def _download(repository: str, revision: str) -> Path:
    """Fetch the manifest and the files that it lists, unless they are here and unchanged."""
    require("huggingface_hub", extra="hub")
    from huggingface_hub import hf_hub_download

    # The Hub's own cache is made of links, and a bundle's files may not lead out of its folder.
    folder = cache_folder() / "hub" / f"{repository}@{quote(revision, safe='')}"

    def fetch(name: str) -> None:
        try:
            hf_hub_download(repository, name, revision=revision, local_dir=folder)
        except Exception as error:  # the Hub's client and its HTTP library share no base class
            cause = str(error).split("\n\nPlease")[0]
            raise BundleError(
                f"{repository} is no folder here, and its {name} could not be fetched from Hugging Face "
                f"({cause:.200}): check the name, the network and `hf auth login`"
            ) from error

    fetch(MANIFEST)
    bundle = Bundle(folder)
    for name in bundle.manifest.files:
        bundle.place(name)  # refuses one that leads out of the folder
        fetch(name)
    return folder
