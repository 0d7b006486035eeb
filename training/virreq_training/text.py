"""The frozen text encoder that both networks are trained against."""

CLIP_ARCHITECTURE = "ViT-B-32"
TEMPLATES = ("{}",)  # the bare name
TEXT_WIDTH = 512
