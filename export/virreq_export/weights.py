"""Fetching public weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from virreq_sdk.errors import BundleError


@contextmanager
def download_errors(what: str) -> Iterator[None]:
    """The hub's clients raise many kinds of error, with pages of text, when the network is not there."""
    try:
        yield
    except Exception as error:
        detail = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
        raise BundleError(
            f"the weights of {what} could not be downloaded from Hugging Face: check the network, or copy a built "
            f"bundle here and pass its folder as the bundle ({detail})"
        ) from error


def pretrained(architecture: str, repository: str) -> Any:
    """A transformers model, by the name of its class."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with download_errors(repository):
        return getattr(transformers, architecture).from_pretrained(repository).eval()
