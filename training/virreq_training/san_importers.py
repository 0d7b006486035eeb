"""OpenAI's CLIP, and the checkpoints of SAN's authors, into our SAN."""

import re

from virreq_sdk.bundle import Weights
from virreq_sdk.files import PathLike
from virreq_training.importers import Rules, Tensors, load_tensors, read_tensors, record, renamed
from virreq_training.san import San
from virreq_training.text import clip_weights, pretrained_clip

CLIP_RULES: Rules = (
    (r"^(visual|clip_visual_extractor|clip_rec_head)\.", "clip."),
    (r"^clip\.(transformer\.)?resblocks\.", "clip.blocks."),
    (r"^clip\.conv1\.", "clip.patches."),
    (r"^clip\.class_embedding$", "clip.class_token"),
    (r"^clip\.positional_embedding$", "clip.positions"),
    (r"^clip\.ln_pre\.", "clip.first_norm."),
    (r"^clip\.ln_post\.", "clip.last_norm."),
    (r"^clip\.proj$", "clip.projection.weight"),
    (r"\.ln_(\d)\.", r".norm\1."),
    (r"\.attn\.in_proj_", ".qkv."),
    (r"\.attn\.out_proj\.", ".out."),
    (r"\.mlp\.c_fc\.", ".fc1."),
    (r"\.mlp\.c_proj\.", ".fc2."),
    (r"^(ov_classifier\.)?logit_scale$", "log_scale"),
)
SAN_RULES: Rules = (
    *CLIP_RULES,
    (r"^ov_classifier\.bg_embed$", "nothing"),
    (r"^side_adapter_network\.(vit_model\.)?", "side."),
    (r"^side\.query_embed$", "side.queries"),
    (r"^side\.query_pos_embed$", "side.query_positions"),
    (r"^side\.pos_embed$", "side.positions"),
    (r"^side\.patch_embed\.proj\.", "side.patches."),
    (r"\.attn\.qkv\.", ".qkv."),
    (r"\.attn\.proj\.", ".out."),
    (r"\.mlp\.(fc\d)\.", r".\1."),
    (r"^side\.fusion_layers\.layer_(\d)\.input_proj\.", r"side.fusions.\1."),
    (r"^side\.mask_decoder\.bias_scaling\.", "head.scaling."),
    *(
        (rf"^side\.mask_decoder\.{theirs}_mlp\.layers\.{layer}\.", f"head.{ours}.{2 * layer}.")
        for theirs, ours in (("query", "query"), ("pix", "pixel"), ("attn", "attention"))
        for layer in range(3)
    ),
)
SAN_DROPPED = r"criterion\.|pixel_(mean|std)$|ov_classifier\.(?!bg_embed$|logit_scale$)"  # the text encoder is OpenAI's
UNTOUCHED = ("mean", "deviation", "adapter.")


def import_clip(network: San) -> tuple[Weights, ...]:
    """Give a new SAN the image encoder of the CLIP that its config names, unless the config has a `tower`."""
    if network.config.tower:
        return ()
    load_tensors(network, _openai(network), network.config.clip, (*UNTOUCHED, "side.", "head.", "sls", "nothing"))
    return (clip_weights(network.config.clip),)


def import_san(network: San, source: PathLike, licence: str = "MIT (SAN)") -> tuple[Weights, ...]:
    """All of a SAN from a file in its authors' layout. If that leaves CLIP's frozen weights out, they are OpenAI's."""

    def numbered_on(found: re.Match[str]) -> str:
        return f"clip_rec_head.resblocks.{network.split + int(found[1])}"

    given = read_tensors(source)
    given = {re.sub(r"^clip_rec_head\.resblocks\.(\d+)", numbered_on, name): each for name, each in given.items()}
    tensors = _fitted(renamed(given, SAN_RULES, SAN_DROPPED), network)
    if "clip.positions" in tensors and "clip.patches.weight" not in tensors:
        tensors = _openai(network) | tensors
    load_tensors(network, tensors, source, (*UNTOUCHED, "log_scale"))
    return clip_weights(network.config.clip), record(source, licence)


def _openai(network: San) -> Tensors:
    tensors = pretrained_clip(network.config.clip).state_dict()
    return _fitted(renamed(tensors, CLIP_RULES, r"(?!visual\.|logit_scale$)"), network)


def _fitted(tensors: Tensors, network: San) -> Tensors:
    """Joint projections are cut in three, and axes of length 1, as of 1x1 convolutions, go where ours have none."""
    own, fitted = network.state_dict(), Tensors()
    for name, tensor in tensors.items():
        if ".qkv." in name and tensor.ndim and len(tensor) % 3 == 0:
            parts = zip(("query", "key", "value"), tensor.chunk(3), strict=False)
            fitted |= {name.replace(".qkv.", f".{role}."): part for role, part in parts}
        elif name == "clip.projection.weight" and tensor.ndim == 2:
            fitted[name] = tensor.T
        elif name in own and tensor.squeeze().shape == own[name].squeeze().shape:
            fitted[name] = tensor.reshape(own[name].shape)
        else:
            fitted[name] = tensor
    return fitted
