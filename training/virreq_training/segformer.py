"""The paper's Type-I network: SegFormer's pixel features, scored against CLIP's text embeddings."""

import math
from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize, pad

from virreq_sdk.models.segformer import Windows
from virreq_sdk.sizing import Sizing
from virreq_training.adapter import Adaptable, adapter_of
from virreq_training.encoders import Encoder, EncoderName, conv_norm_relu
from virreq_training.text import TEXT_WIDTH

STAGE_STRIDES = (4, 8, 16, 32)
TEMPERATURE = 0.07


class SegFormerConfig(Adaptable):
    """The defaults are the paper's for Cityscapes."""

    family: Literal["segformer"] = "segformer"
    encoder: EncoderName = "mit_b0"
    decoder_width: int = Field(default=256, ge=1, le=4096)
    channels: int = Field(default=512, ge=1, le=4096)  # of a pixel's feature
    stride: Literal[4, 8, 16] = 4  # of the feature map
    text_layers: int = Field(default=4, ge=1, le=16)
    sizing: Sizing = Sizing()
    windows: Windows | None = Windows()


class Decoder(nn.Module):
    """The paper concatenates the resized stages and mixes them with one 1x1 convolution.

    Mixing commutes with resizing, so each stage gets its share of that convolution while it is small.
    """

    def __init__(self, widths: list[int], config: SegFormerConfig) -> None:
        super().__init__()
        width = config.decoder_width
        self.factors = [stride / config.stride for stride in STAGE_STRIDES]
        self.laterals = nn.ModuleList(conv_norm_relu(each, width, 1) for each in widths)
        self.mixes = nn.ModuleList(nn.Conv2d(width, width, 1, bias=False) for _ in widths)
        self.norm = nn.BatchNorm2d(width)
        self.output = conv_norm_relu(width, config.channels, 3)
        self.dropout = nn.Dropout2d(0.1)

    def forward(self, stages: list[Tensor]) -> Tensor:
        shares = []
        for x, lateral, mix, factor in zip(stages, self.laterals, self.mixes, self.factors, strict=True):
            x = lateral(x)
            x = mix(interpolate(x, scale_factor=factor, mode="bilinear") if factor < 1 else x)
            shares.append(interpolate(x, scale_factor=factor, mode="bilinear") if factor > 1 else x)
        features: Tensor = self.dropout(self.output(self.norm(sum(shares[1:], shares[0])).relu()))
        return features


class SegFormer(nn.Module):
    """One feature map serves every level of the tree."""

    def __init__(self, config: SegFormerConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config.encoder, STAGE_STRIDES)
        self.decoder = Decoder(self.encoder.widths, config)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([TEXT_WIDTH] * config.text_layers + [config.channels]):
            # PyTorch's own start would let the biases drown the differences between labels.
            layer = nn.Linear(inputs, outputs)
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
            layers += [layer, nn.ReLU()]
        self.text_projection = nn.Sequential(*layers[:-1])
        self.log_scale = nn.Parameter(torch.tensor(-math.log(TEMPERATURE)))
        self.adapter = adapter_of(config, config.channels)

    def forward(self, images: Tensor, embeddings: Tensor) -> Tensor:
        """(batch, 1 + labels, rows, columns) logits for (labels, 512) unit embeddings. "Others" is first, and 0."""
        features = normalize(self.features(images), dim=1)
        return pad(torch.einsum("bchw,lc->blhw", features, self.queries(embeddings)), (0, 0, 0, 0, 1, 0))

    def features(self, images: Tensor) -> Tensor:
        """(batch, channels, rows, columns), not yet of unit length. `Encoder` says what images are."""
        features: Tensor = self.adapter(self.decoder(self.encoder(images)).permute(0, 2, 3, 1))
        return features.permute(0, 3, 1, 2)

    def queries(self, embeddings: Tensor) -> Tensor:
        """(labels, channels) vectors whose products with unit features are the logits."""
        return normalize(self.text_projection(embeddings), dim=1) * self.log_scale.exp()
