"""The paper's few-shot step: a bottleneck on a trained Type-I network's visual features, after CLIP-Adapter."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor, nn


class AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    reduction: int = Field(default=4, ge=1, le=64)  # the bottleneck is so many times narrower than a feature
    share: float = Field(default=0.2, gt=0, le=1)  # of its output in the adapted feature


class Adaptable(BaseModel):
    """The config of a network that can take an adapter."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    adapter: AdapterConfig | None = None

    @model_serializer(mode="wrap")
    def _unmentioned_if_absent(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Readers from before adapters refuse the key, as they should only if there is one."""
        return {key: value for key, value in serialise(self).items() if key != "adapter" or value is not None}


class Adapter(nn.Module):
    """On (..., channels) features, before they are scaled to unit length."""

    def __init__(self, channels: int, config: AdapterConfig) -> None:
        super().__init__()
        width, self.share = max(1, channels // config.reduction), config.share
        self.down, self.up = nn.Linear(channels, width, bias=False), nn.Linear(width, channels, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        adapted: Tensor = self.up(self.down(features).relu()).relu()
        return self.share * adapted + (1 - self.share) * features


def adapter_of(config: Adaptable, channels: int) -> nn.Module:
    return Adapter(channels, config.adapter) if config.adapter else nn.Identity()
