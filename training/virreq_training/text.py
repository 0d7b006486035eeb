"""The frozen text encoders that the networks are trained against."""

from functools import lru_cache
from typing import Any, NamedTuple

import open_clip
import torch
from torch import Tensor
from torch.nn.functional import normalize

from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError
from virreq_sdk.texts import MAX_BATCH

TEXT_WIDTH = 512  # of `BARE_NAMES`


class TextModel(NamedTuple):
    architecture: str  # of OpenAI's CLIP, as open_clip names it
    templates: tuple[str, ...]  # a wording's embedding is the mean over these


BARE_NAMES = TextModel("ViT-B-32", ("{}",))  # SegFormer's and CondInst's


def pretrained_clip(architecture: str) -> Any:
    try:
        return open_clip.create_model(f"{architecture}-quickgelu", pretrained="openai").eval()
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]  # the hub's client writes pages
        raise InputError(f"CLIP's weights could not be had from Hugging Face: check the network ({cause})") from error


def clip_weights(architecture: str) -> Weights:
    return Weights(origin=f"OpenAI CLIP {architecture}", licence="MIT")


@lru_cache(4)
@torch.no_grad()
def embed(wordings: tuple[str, ...], model: TextModel = BARE_NAMES) -> Tensor:
    """(wordings, width) unit vectors, as a bundle's text graph gives them."""
    clip = pretrained_clip(model.architecture)
    tokens = open_clip.tokenize(
        [template.replace("{}", wording) for wording in wordings for template in model.templates]
    )
    # Attention is causal, so the padding after the longest sentence changes nothing, and it is most of the work.
    length = int(tokens.any(0).sum())
    clip.positional_embedding = torch.nn.Parameter(clip.positional_embedding[:length])
    clip.attn_mask = clip.attn_mask[:length, :length]
    vectors = torch.cat([clip.encode_text(batch, normalize=True) for batch in tokens[:, :length].split(MAX_BATCH)])
    return normalize(vectors.unflatten(0, (len(wordings), -1)).mean(1), dim=1)
