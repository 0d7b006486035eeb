"""Public weights into our networks. Every name and shape must match, or nothing is changed."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import huggingface_hub
import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_training.bpr import Bpr
from virreq_training.checkpoint import check_tensors
from virreq_training.condinst import CondInst
from virreq_training.segformer import SegFormer

Tensors = dict[str, Tensor]
Rules = Sequence[tuple[str, str]]  # patterns and their replacements, applied in turn

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
COUNTER = "num_batches_tracked"  # batch norm's, which not every layout stores

# From the names in NVIDIA's published files to those of transformers' modules.
MIT_RULES: Rules = (
    (r"^segformer\.", ""),
    (r"^encoder\.(patch_embeddings|layer_norm)\.(\d)\.", r"stages.\2.\1."),
    (r"^encoder\.block\.(\d)\.", r"stages.\1.blocks."),
    (r"attention\.self\.([qkv])(uery|ey|alue)\.", r"attention.\1_proj."),
    (r"attention\.self\.sr\.", "attention.sequence_reduction.sequence_reduction."),
    (r"attention\.self\.layer_norm\.", "attention.sequence_reduction.layer_norm."),
    (r"attention\.output\.dense\.", "attention.o_proj."),
    (r"mlp\.dense(\d)\.", r"mlp.fc\1."),
    (r"layer_norm_1\.", "layernorm_before."),
    (r"layer_norm_2\.", "layernorm_after."),
)
MIT_DROPPED = r"(classifier|decode_head)\."

CONDINST_RULES: Rules = (
    (r"^backbone\.bottom_up\.(stem\.)?", "encoder.body."),
    *((rf"\.res{stage + 1}\.", f".layer{stage}.") for stage in range(1, 5)),
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
    *((rf"^backbone\.fpn_(lateral|output){level + 3}\.", rf"pyramid.\1s.{level}.") for level in range(3)),
    (r"^backbone\.top_block\.", "pyramid."),
    (r"^proposal_generator\.fcos_head\.", ""),
    (r"^cls_tower\.", "class_tower."),
    (r"^bbox_tower\.", "box_tower."),
    (r"^bbox_pred\.", "box."),
    (r"^ctrness\.", "centreness."),
)
CONDINST_DROPPED = r"proposal_generator\.fcos_head\.cls_logits\.|mask_head\.|pixel_(mean|std)$"


def import_encoder(
    network: SegFormer | CondInst | Bpr, source: PathLike, licence: str = "see the weights' source"
) -> Weights:
    """Start a network's encoder from timm's weights, or from transformers' MiT or SegFormer, whose head is dropped.

    `source` is a file, a folder in Hugging Face's layout, or a name there such as "timm/resnet18.a1_in1k". The result
    is the record for `Checkpoint.weights`.
    """
    encoder, tensors = network.encoder, read_tensors(source)
    if encoder.is_mit:
        tensors = renamed(tensors, MIT_RULES, MIT_DROPPED)
    elif isinstance(network, CondInst) and network.config.stride_first:
        raise InputError(f"{source} is taken for timm's layout, which strides on the 3x3: set stride_first to false")
    else:
        # An encoder is timm's classifier without its head, and with some dots in its names turned into underscores.
        with torch.device("meta"):
            whole = timm.create_model(encoder.name).state_dict()
        own = {name.replace(".", "_"): name for name in encoder.body.state_dict()}
        head = {name for name in whole if name.replace(".", "_") not in own}
        tensors = {own.get(name.replace(".", "_"), name): each for name, each in tensors.items() if name not in head}
    load_tensors(encoder.body, tensors, source)
    return record(source, licence)


def import_condinst(network: CondInst, source: PathLike, licence: str = "non-commercial (AdelaiDet)") -> Weights:
    """Start from a CondInst file in AdelaiDet's layout. It has no text layers, so those are still to be trained."""
    if not network.config.stride_first:
        raise InputError(
            f"{source} is taken for AdelaiDet's layout, which strides on the 1x1: set stride_first to true"
        )
    tensors = renamed(read_tensors(source), CONDINST_RULES, CONDINST_DROPPED)
    scales = [f"scales.{level}.scale" for level in range(len(network.box_scales))]
    if all(name in tensors for name in scales):
        tensors["box_scales"] = torch.cat([tensors.pop(name).flatten() for name in scales])
    # That stem reads BGR less the mean, and ours reads RGB less the same mean, over the deviation.
    stem = tensors.get("encoder.body.conv1.weight")
    if stem is not None and stem.shape[1:2] == (3,):
        tensors["encoder.body.conv1.weight"] = stem.flip(1) * network.encoder.deviation.cpu()
    load_tensors(network, tensors, source, kept=("text_", "log_temperature", "encoder.mean", "encoder.deviation"))
    return record(source, licence)


def read_tensors(source: PathLike) -> Tensors:
    """The tensors of a safetensors file, or of a PyTorch file that holds nothing but data."""
    path = _file(source)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{source} holds more than tensors and could run code when loaded, so it is refused") from None
    except (safetensors.SafetensorError, RuntimeError, EOFError, KeyError, IndexError):
        raise InputError(f"{source} is not a whole safetensors or PyTorch file: download it again") from None
    if isinstance(content, Mapping):
        content = content.get("model", content.get("state_dict", content))
    if not (isinstance(content, Mapping) and all(isinstance(value, Tensor) for value in content.values())):
        raise InputError(f"{source} is not a mapping from names to tensors")
    return {str(name): tensor for name, tensor in content.items()}


def _file(source: PathLike) -> Path:
    path = Path(source)
    if path.is_file():
        return path
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w-]*/[\w.-]+(?<!\.pth)(?<!\.safetensors)", source)
    for name in WEIGHT_FILES:
        if (path / name).is_file():
            return path / name
        if is_name and not path.is_dir():
            try:
                return Path(huggingface_hub.hf_hub_download(str(source), name))
            except huggingface_hub.errors.EntryNotFoundError:
                continue
            except OSError:  # the hub's HTTP errors are among these
                break
    raise InputError(f"{source} is no file of weights, nor could one be had from Hugging Face by that name")


def renamed(tensors: Tensors, rules: Rules, dropped: str) -> Tensors:
    kept = {}
    for name, tensor in tensors.items():
        if not re.match(dropped, name):
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            kept[name] = tensor
    return kept


def load_tensors(module: nn.Module, tensors: Tensors, source: PathLike, kept: tuple[str, ...] = ()) -> None:
    """Tensors whose names start with one of `kept` stay as they are."""
    own = module.state_dict()
    tensors = {name: each for name, each in own.items() if name.startswith(kept) or name.endswith(COUNTER)} | tensors
    try:
        check_tensors(tensors, own)
    except InputError as error:
        raise InputError(f"{source} does not fit this network: {error}") from None
    module.load_state_dict(tensors)


def record(source: PathLike, licence: str) -> Weights:
    """A bundle travels, so it names a file without the folders above it."""
    return Weights(origin=Path(source).name if Path(source).exists() else str(source), licence=licence)
