"""The libraries' own modules, with no more around them than inputs and outputs need, and their stock ONNX export."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear, normalize

SIGLIP, DINO = "google/siglip2-base-patch16-224", "facebook/dinov2-with-registers-small"
DINO_CODE = "transformers.models.dinov2_with_registers.modeling_dinov2_with_registers"
SIGLIP_STATS = (0.5,) * 3, (0.5,) * 3
IMAGENET_STATS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_TOKENS, SIGLIP_TOKENS = 77, 64  # each reads every sentence at this length
FOCUS = 10  # how strongly a cell prefers the cells most like it

Example = tuple[Tensor, Sequence[int]]  # an input, and its axes that vary


class Stock(nn.Module):
    """A function of some modules, as a module. Pixels are (height, width, 3) RGB from 0 to 255."""

    def __init__(self, function: Callable[..., Any], parts: Sequence[Any], outputs: str, **inputs: Example) -> None:
        super().__init__()
        self.function, self.parts, self.outputs, self.inputs = function, nn.ModuleList(parts), outputs.split(), inputs
        self.eval()

    def forward(self, *ordered: Tensor, **named: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*self.parts, *ordered, **named))

    # DINOv2 with registers calls int() on the image's sides, which would fix them at the example's.
    @patch(f"{DINO_CODE}.torch_int", lambda value: int(value) if isinstance(value, float) else value)
    def export(self, path: Path) -> None:
        """With the exporter's defaults."""
        examples, axes = zip(*self.inputs.values(), strict=True)
        torch.onnx.export(
            self,
            examples,
            path,
            input_names=list(self.inputs),
            output_names=self.outputs,
            dynamic_shapes=(tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes),),
            verbose=False,
        )


def stock_model(name: str, folder: Path) -> Stock:
    """The default bundle's models have names of their own. The paper's networks have those of their graphs."""
    match name:
        case "clip-vit-b-32.text":
            return Stock(_clip_text, [_clip()], "embeddings", tokens=_sentences(CLIP_TOKENS))
        case "siglip.text":
            text = _pretrained("SiglipTextModel", SIGLIP)
            return Stock(_siglip_text, [text], "embeddings", tokens=_sentences(SIGLIP_TOKENS))
        case "cells":
            towers = _pretrained("SiglipVisionModel", SIGLIP), _pretrained("Dinov2WithRegistersModel", DINO)
            return Stock(_cells, towers, "cells looks", clip_pixels=_pixels(272, 368), dino_pixels=_pixels(406, 546))
        case "sam.image":
            return Stock(_sam_image, [_sam()], "fine medium coarse", pixels=(_pixels(1024, 1024)[0], []))
        case "sam.click":
            sides = {"fine": (32, 256), "medium": (64, 128), "coarse": (256, 64)}
            maps = {key: (torch.zeros(1, channels, side, side), []) for key, (channels, side) in sides.items()}
            return Stock(_sam_click, [_sam()], "masks ious", **maps, point=(torch.ones(2), []))
    network, vectors = _network(folder, name.partition(".")[0]), (torch.ones(3, 512), [0])
    match name:
        case "segformer.image":
            return Stock(_features, [network], "features", pixels=_pixels(288, 416))
        case "segformer.queries":
            return Stock(lambda net, embeddings: [net.queries(embeddings)], [network], "queries", embeddings=vectors)
        case "segformer.scores":
            features, queries = ((torch.ones(count, network.config.channels), [0]) for count in (9, 3))
            return Stock(
                lambda features, queries: [queries @ features.T], [], "logits", features=features, queries=queries
            )
        case "condinst.image":
            outputs = "classes distances centreness controllers mask_features"
            return Stock(_heads, [network], outputs, pixels=_pixels(288, 416))
        case "condinst.queries":
            return Stock(type(network).queries, [network], "vectors biases", embeddings=vectors)
    raise KeyError(f"there is no stock model for {name}")


def _sentences(length: int) -> Example:
    return torch.ones(4, length, dtype=torch.int32), [0]


def _pixels(height: int, width: int) -> Example:
    return torch.zeros(height, width, 3, dtype=torch.uint8), [0, 1]


def _batch(pixels: Tensor) -> Tensor:
    """It stays channels-last in memory, which is the faster layout for PyTorch's convolutions."""
    return (pixels if pixels.is_floating_point() else pixels.float())[None].permute(0, 3, 1, 2)


def _standard(pixels: Tensor, stats: Sequence[Sequence[float]]) -> Tensor:
    batch = _batch(pixels)
    mean, deviation = (batch.new_tensor(each).view(3, 1, 1) for each in stats)
    return (batch / 255 - mean) / deviation


# Each library is imported with its first model, so that a start-up pays only for what it needs.


@cache
def _clip() -> Any:
    import open_clip

    return open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai")


@cache
def _pretrained(architecture: str, repository: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, architecture).from_pretrained(repository)


_sam = partial(_pretrained, "Sam2Model", "facebook/sam2.1-hiera-tiny")


@cache
def _network(folder: Path, family: str) -> Any:
    from virreq_training.checkpoint import Checkpoint

    return Checkpoint.load(folder / f"{family}.safetensors").network


def _clip_text(clip: Any, tokens: Tensor) -> list[Tensor]:
    return [clip.encode_text(tokens.long())]


def _siglip_text(text: Any, tokens: Tensor) -> list[Tensor]:
    return [text(tokens.long()).pooler_output]


def _cells(vision: Any, dino: Any, clip_pixels: Tensor, dino_pixels: Tensor) -> list[Tensor]:
    """What SigLIP's head makes of each patch alone, averaged over the cells that look alike to DINOv2; and DINOv2's."""
    tokens = vision(_standard(clip_pixels, SIGLIP_STATS), interpolate_pos_encoding=True).last_hidden_state[0]
    head, pool = vision.head, vision.head.attention
    values = pool.out_proj(linear(tokens, pool.in_proj_weight.chunk(3)[2], pool.in_proj_bias.chunk(3)[2]))
    meanings = normalize(values + head.mlp(head.layernorm(values)), dim=1)
    rows, columns = clip_pixels.shape[0] // 16, clip_pixels.shape[1] // 16
    finer = dino_pixels.shape[0] // 14, dino_pixels.shape[1] // 14
    meanings = interpolate(meanings.view(1, rows, columns, -1).permute(0, 3, 1, 2), finer, mode="bilinear")
    looks = dino(_standard(dino_pixels, IMAGENET_STATS)).last_hidden_state[0, 1 + dino.config.num_register_tokens :]
    looks = normalize(looks, dim=1)
    return [normalize((FOCUS * looks @ looks.T).softmax(dim=1) @ meanings[0].flatten(1).T, dim=1), looks]


def _sam_image(sam: Any, pixels: Tensor) -> Any:
    return sam.get_image_embeddings(_standard(pixels, IMAGENET_STATS))


def _sam_click(sam: Any, fine: Tensor, medium: Tensor, coarse: Tensor, point: Tensor) -> list[Tensor]:
    on = torch.ones(1, 1, 1, dtype=torch.int32)
    answer = sam(image_embeddings=[fine, medium, coarse], input_points=point.view(1, 1, 1, 2), input_labels=on)
    return [answer.pred_masks[0, 0], answer.iou_scores[0, 0]]


def _features(network: Any, pixels: Tensor) -> list[Tensor]:
    return [normalize(network.features(_batch(pixels))[0].permute(1, 2, 0).flatten(0, 1), dim=1)]


def _heads(network: Any, pixels: Tensor) -> list[Tensor]:
    return [output[0] for output in network(_batch(pixels))]
