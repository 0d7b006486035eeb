"""The size at which a trained network sees an image."""

from pydantic import BaseModel, ConfigDict, Field

from virreq_sdk.geometry import Size

SIDE_MULTIPLE = 32  # of a network's input: its encoder's largest stride
MIN_SIDE = 64
MAX_SIDE = 8192


class Sizing(BaseModel):
    """An image is scaled, keeping its shape, to the largest size that fits both bounds."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    short_side: int = Field(default=1024, ge=MIN_SIDE, le=MAX_SIDE)
    long_side: int = Field(default=2048, ge=MIN_SIDE, le=MAX_SIDE)
    enlarge: bool = False  # whether a smaller image grows to the bounds too

    def scaled(self, size: Size) -> Size:
        scale = min(self.short_side / min(size), self.long_side / max(size))
        scale = scale if self.enlarge else min(scale, 1)
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
