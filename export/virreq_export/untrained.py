"""Networks with random weights, for latency work. They are set up to give every later step something to do."""

import re
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from virreq_export.network_graphs import as_batch
from virreq_export.photos import calibration_photos
from virreq_sdk.errors import InputError, first_fault
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.probe_loop import CONTROLLER_PARTS, MASK_CHANNELS
from virreq_training.checkpoint import Checkpoint, Config, build_network
from virreq_training.condinst import CondInst, CondInstConfig
from virreq_training.san import San, SanConfig
from virreq_training.san_importers import import_clip
from virreq_training.segformer import SegFormer, SegFormerConfig

SAN_SIZES: dict[str, dict[str, Any]] = {"": {}, "b16": {}, "l14": {"clip": "ViT-L-14-336", "clip_stride": 20}}
REACH = 3.0  # of every box and mask from its cell, in strides


def named_config(name: str, family: str | tuple[str, ...]) -> Config:
    """From a name such as segformer-b0, condinst-r50, segformer-resnet18, san or san-144, of this family or these."""
    prefix, _, size = name.partition("-")
    wanted = (family,) if isinstance(family, str) else family
    if prefix not in wanted or not (size in SAN_SIZES or size.isdecimal() if prefix == "san" else size):
        raise InputError(
            f"{name!r} does not name a {' or '.join(wanted)} network: write, say, --random segformer-b0+condinst-r50"
        )
    try:
        if prefix == "san":
            return SanConfig.model_validate(SAN_SIZES.get(size, {"width": size}))
        encoder = re.sub(r"^r(?=\d+$)", "resnet", re.sub(r"^(?=b\d$)", "mit_", size))
        return SegFormerConfig(encoder=encoder) if prefix == "segformer" else CondInstConfig(encoder=encoder)
    except ValidationError as error:
        raise InputError(f"{name!r}: {first_fault(error)}") from None


def untrained(config: Config, seed: int = 0) -> Checkpoint:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = build_network(config).eval()
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
                module.weight.fill_(0.2)  # timm starts residual branches at 0, which would hide them from the gate
        if isinstance(network, SegFormer):
            _centre_features(network)
        elif isinstance(network, CondInst):
            _find_diamonds(network)
        # CLIP's outliers decide which layers run in int8, and so how fast.
        weights = import_clip(network) if isinstance(network, San) else ()
    return Checkpoint(network, Knowledge.load("cpp"), weights, trained=False)


def _centre_features(network: SegFormer) -> None:
    """Fit the decoder's norms to photographs. Otherwise all cells look alike, and one label wins them all."""
    stages = network.encoder(torch.cat([as_batch(torch.tensor(p.resized((128, 128)))) for p in calibration_photos()]))
    for module in network.decoder.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    network.decoder.train()(stages)
    network.eval()


def _find_diamonds(network: CondInst) -> None:
    """Every cell reports a likely instance of any label, whose mask is roughly a diamond around it."""
    network.text_bias.get_parameter("bias").fill_(2)
    network.text_projection.weight.mul_(0.2)
    network.centreness.get_parameter("bias").fill_(1)
    network.box.get_parameter("bias").fill_(REACH)
    network.controller.weight.mul_(0.05)
    first, second, third, *_, last_bias = network.controller.get_parameter("bias").split(list(CONTROLLER_PARTS))
    first.view(MASK_CHANNELS, -1)[:4, :2] = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]) * 8.0  # now in strides
    second.view(MASK_CHANNELS, -1).fill_diagonal_(1)
    third[:4], last_bias[0] = -1, REACH
