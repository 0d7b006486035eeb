"""The default bundle's two families, from public weights."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from virreq_export import sam2_graphs, siglip, vocabulary
from virreq_export.clip_dino_graphs import SIGLIP_STATS, ClipDinoImage, DinoImage, SiglipImage, mix
from virreq_export.cpu_variant import int8_transformer
from virreq_export.gpu_variant import fp16
from virreq_export.layers import IMAGENET_STATS, Normalise
from virreq_export.photos import calibration_photos, parity_photos
from virreq_export.sources import FamilySource, GraphSource, Sample, fixed
from virreq_export.weights import pretrained
from virreq_sdk.bundle import FamilyEntry, ShapeRange, Weights
from virreq_sdk.geometry import Size
from virreq_sdk.images import Photo
from virreq_sdk.models import clip_dino, sam2
from virreq_sdk.models.clip_dino import CLIP_PATCH, DINO_PATCH, MAX_PATCHES, MIN_PATCHES
from virreq_sdk.models.words import Level, Settings

DINO, SAM = "facebook/dinov2-with-registers-small", "facebook/sam2.1-hiera-tiny"
CONSTANTS = Path(__file__).with_name("calibration") / "constants.json"  # that package writes it
FINER = 1.7


def type1_settings(constants: dict[str, Any]) -> Settings:
    return Settings(
        scene=Level(tokens=360, backgrounds=vocabulary.BACKGROUNDS, rivals=vocabulary.THINGS, **constants["scene"]),
        parts=Level(tokens=200, backgrounds=vocabulary.REMAINDERS, rivals=vocabulary.PARTS, **constants["parts"]),
        thing=constants["thing"],
        typical=constants["typical"],
        wordings=vocabulary.WORDINGS,
        phrases=vocabulary.PHRASES,
        finer=FINER,
    )


def type1_source() -> FamilySource:
    vision, dino = siglip.load_siglip().vision_model, pretrained("Dinov2WithRegistersModel", DINO)
    constants = json.loads(CONSTANTS.read_text())
    settings = type1_settings(constants)
    text = siglip.text_source(vocabulary.TEMPLATES, settings.prompts()[::16])

    def sample(photo: Photo, grid: Size) -> Sample:
        return {
            "clip_pixels": photo.resized((grid[0] * CLIP_PATCH, grid[1] * CLIP_PATCH)),
            "dino_pixels": photo.resized((round(grid[0] * FINER) * DINO_PATCH, round(grid[1] * FINER) * DINO_PATCH)),
        }

    def shapes(patch: int, finer: float) -> ShapeRange:
        low, rows, columns, high = (round(side * finer) * patch for side in (MIN_PATCHES, 16, 22, MAX_PATCHES))
        return ShapeRange(min=(low, low, 3), usual=(rows, columns, 3), max=(high, high, 3))

    graph = GraphSource(
        name=clip_dino.GRAPH,
        module=ClipDinoImage(SiglipImage(vision, **constants["heads"]), DinoImage(dino)),
        inputs={"clip_pixels": shapes(CLIP_PATCH, 1), "dino_pixels": shapes(DINO_PATCH, FINER)},
        outputs=["sharp", "smooth", "dino", "whole"],
        samples=list(map(sample, parity_photos(), [(24, 17), (11, 13)])),
        variants={"int8": int8_transformer, "fp16": fp16},
        calibration=[sample(photo, (18, 18)) for photo in calibration_photos()],
        reference=partial(_stock_type1, vision, dino, constants["heads"]),
    )
    entry = FamilyEntry(
        family="clip_dino",
        settings=settings.model_dump(),
        capabilities=["regions", "open vocabulary"],
        text_encoder=text.name,
        weights=[siglip.SIGLIP, Weights(origin=DINO, licence="Apache-2.0")],
    )
    return FamilySource(entry, [graph], text, prompts=settings.prompts())


def type2_source() -> FamilySource:
    sam, side = pretrained("Sam2Model", SAM), (sam2.SIDE, sam2.SIDE)
    photo: Sample = {"pixels": parity_photos()[0].resized(side)}
    with torch.no_grad():
        tokens = _stock_encoder(sam, torch.tensor(photo["pixels"]))
    features = {name: each.numpy() for name, each in zip(("fine", "medium", "image"), tokens, strict=True)}
    encoder = GraphSource(
        name=sam2.ENCODER,
        module=sam2_graphs.Encoder(sam),
        inputs={"pixels": fixed(*side, 3)},
        outputs=list(features),
        samples=[photo],
        variants={"int8": int8_transformer, "fp16": fp16},
        calibration=[{"pixels": each.resized(side)} for each in calibration_photos()[:2]],
        reference=partial(_stock_encoder, sam),
    )

    def sample(*points: tuple[float, float, int]) -> Sample:
        rows = np.array([*points, (0, 0, sam2.END)], np.float32)
        return {**features, "points": rows[:, :2].copy(), "kinds": rows[:, 2].astype(np.int32)}

    box = (0.15, 0.1, sam2.TOP_LEFT), (0.9, 0.9, sam2.BOTTOM_RIGHT)
    decoder = GraphSource(
        name=sam2.DECODER,
        module=sam2_graphs.Decoder(sam),
        inputs={
            **{name: fixed(*each.shape) for name, each in features.items()},
            "points": ShapeRange(min=(2, 2), usual=(2, 2), max=(sam2.MAX_POINTS, 2)),
            "kinds": ShapeRange(min=(2,), usual=(2,), max=(sam2.MAX_POINTS,)),
        },
        outputs=["masks", "ious"],
        samples=[sample((0.5, 0.4, sam2.ON), (0.1, 0.9, sam2.OFF), *box), sample((0.75, 0.7, sam2.ON))],
        variants={"int8": int8_transformer, "fp16": fp16},
        calibration=[sample((0.3, 0.3, sam2.ON)), sample((0.6, 0.8, sam2.OFF), *box)],
        reference=partial(_stock_decoder, sam),
    )
    entry = FamilyEntry(
        family="sam2",
        settings=json.loads(CONSTANTS.read_text())["instances"],
        capabilities=["instances", "refine"],
        weights=[Weights(origin=SAM, licence="Apache-2.0")],
    )
    return FamilySource(entry, [encoder, decoder])


# The parity gate's oracles: the same results from the libraries' own forward passes.


def _stock_type1(
    vision: Any, dino: Any, heads: dict[str, list[float]], clip_pixels: Tensor, dino_pixels: Tensor
) -> list[Tensor]:
    resize, normalize = nn.functional.interpolate, nn.functional.normalize
    outputs = vision(Normalise(*SIGLIP_STATS)(clip_pixels), interpolate_pos_encoding=True)
    tokens, head, pool = outputs.last_hidden_state, vision.head, vision.head.attention
    values = nn.functional.linear(tokens[0], pool.in_proj_weight, pool.in_proj_bias).chunk(3, 1)[2]
    x = pool.out_proj(values * torch.tensor(heads["gains"]).repeat_interleave(pool.head_dim))
    say = (tokens[0] @ torch.tensor(heads["trust"])).softmax(0)[:, None]
    patches, whole = normalize(x + head.mlp(head.layernorm(x))) * say, normalize(outputs.pooler_output)[0]
    grid = [side // CLIP_PATCH for side in clip_pixels.shape[:2]]
    cells = [side // DINO_PATCH for side in dino_pixels.shape[:2]]
    patches = resize(patches.T.reshape(1, -1, *grid), cells, mode="bilinear")[0].flatten(1).T
    looks = normalize(dino(Normalise(*IMAGENET_STATS)(dino_pixels)).last_hidden_state[0, -len(patches) :], dim=1)
    return [*mix(patches, looks), looks, whole]


def _stock_encoder(sam: Any, pixels: Tensor) -> list[Tensor]:
    return list(map(sam2_graphs.to_tokens, sam.get_image_embeddings(Normalise(*IMAGENET_STATS)(pixels))))


def _stock_decoder(
    sam: Any, fine: Tensor, medium: Tensor, image: Tensor, points: Tensor, kinds: Tensor
) -> list[Tensor]:
    fine, medium, image = map(sam2_graphs.to_maps, (fine, medium, image))
    pixels, clicks = points[None, None, :-1] * sam2.SIDE - 0.5, int((kinds <= sam2.ON).sum())
    box = pixels[:, :, clicks:].flatten(2) if clicks < len(kinds) - 1 else None
    prompts = sam.prompt_encoder(pixels[:, :, :clicks], kinds[None, None, :clicks], box, None)
    sam.mask_decoder.dynamic_multimask_via_stability = False
    answers = [
        sam.mask_decoder(image, sam.get_image_wide_positional_embeddings(), *prompts, several, [fine, medium])[:2]
        for several in (False, True)
    ]
    return [torch.cat(pair, 2)[0, 0] for pair in zip(*answers, strict=True)]
