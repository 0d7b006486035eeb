"""The frozen text encoder that both networks are trained against."""

from functools import lru_cache

import open_clip
import torch
from torch import Tensor

from virreq_sdk.errors import InputError
from virreq_sdk.texts import MAX_BATCH

CLIP_ARCHITECTURE = "ViT-B-32"
TEMPLATES = ("{}",)  # the bare name
TEXT_WIDTH = 512


@lru_cache(4)
@torch.no_grad()
def embed(wordings: tuple[str, ...]) -> Tensor:
    """(wordings, 512) unit vectors, as a bundle's text graph gives them."""
    try:
        clip = open_clip.create_model(f"{CLIP_ARCHITECTURE}-quickgelu", pretrained="openai").eval()
    except (OSError, RuntimeError) as error:
        raise InputError(f"CLIP's weights could not be had from Hugging Face: check the network ({error})") from error
    batches = open_clip.tokenize(list(wordings)).split(MAX_BATCH)
    return torch.cat([clip.encode_text(tokens, normalize=True) for tokens in batches])
