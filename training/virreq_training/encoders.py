"""Image encoders: SegFormer's MiT from transformers, or any feature pyramid from timm."""

from typing import Annotated, Any

import timm
import torch
from pydantic import Field
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from virreq_sdk.errors import InputError
from virreq_sdk.sizing import SIDE_MULTIPLE

MIT_DEPTHS = {
    "mit_b0": (2, 2, 2, 2),
    "mit_b1": (2, 2, 2, 2),
    "mit_b2": (3, 4, 6, 3),
    "mit_b3": (3, 4, 18, 3),
    "mit_b4": (3, 8, 27, 3),
    "mit_b5": (3, 6, 40, 3),
}

# timm reads names such as "hf-hub:..." as places to fetch from, and a checkpoint from a stranger names its encoder.
EncoderName = Annotated[str, Field(pattern=r"^\w[\w.]*$")]


class Encoder(nn.Module):
    """(batch, 3, height, width) RGB from 0 to 255, with sides that are multiples of 32, to one map for each stride."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.name = name
        self.is_mit = name in MIT_DEPTHS
        self.body: Any = _mit(name) if self.is_mit else _timm(name)
        if self.is_mit:
            offered, widths = [4, 8, 16, 32], self.body.config.hidden_sizes
            mean, deviation = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        else:
            offered, widths = self.body.feature_info.reduction(), self.body.feature_info.channels()
            mean, deviation = self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"]
        if not set(strides) <= set(offered) or getattr(self.body, "output_fmt", "NCHW") != "NCHW":
            raise InputError(f"the encoder {name} has no channels-first maps at strides {strides}: try a ResNet")
        self.levels = [offered.index(stride) for stride in strides]
        if not self.is_mit and max(strides) < offered[-1]:  # later stages would only cost time
            self.body = timm.create_model(name, features_only=True, out_indices=range(max(self.levels) + 1))
        self.widths: list[int] = [widths[level] for level in self.levels]
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(deviation).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        if not torch.compiler.is_exporting() and any(side % SIDE_MULTIPLE for side in images.shape[2:]):
            raise InputError(f"pad or resize images of {tuple(images.shape[2:])} to multiples of {SIDE_MULTIPLE}")
        x = (images - self.mean) / self.deviation
        maps = [x := stage(x) for stage in self.body.stages] if self.is_mit else self.body(x)
        return [maps[level] for level in self.levels]


def conv_norm_relu(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _mit(name: str) -> Any:
    from transformers import SegformerConfig, SegformerModel  # takes seconds, which a timm encoder can do without

    widths = [32, 64, 160, 256] if name == "mit_b0" else [64, 128, 320, 512]
    model: nn.Module = SegformerModel(SegformerConfig(depths=list(MIT_DEPTHS[name]), hidden_sizes=widths))
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-6  # as in the paper; transformers ignores its own setting for this
    return model


def _timm(name: str) -> Any:
    if not timm.is_model(name):
        raise InputError(f"unknown encoder {name!r}: choose mit_b0 to mit_b5, or a timm model such as resnet18")
    try:
        return timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise InputError(f"timm cannot make an encoder of {name}: {error}") from None
