"""SAN's network, against the supplement's sizes and a plain rendering of the paper from open_clip and timm."""

from dataclasses import replace

import numpy as np
import open_clip
import pytest
import timm
import torch
from open_clip.transformer import QuickGELU, VisionTransformer
from torch import nn
from torch.nn.functional import adaptive_max_pool2d, interpolate, normalize

from virreq_export import san_graphs
from virreq_export.writer import write_graph
from virreq_sdk import InputError, Knowledge
from virreq_training import san_importers
from virreq_training.checkpoint import Checkpoint
from virreq_training.learner import Learner
from virreq_training.proposals import MaskTargets, ProposalTask, match
from virreq_training.recipe import Recipe, SanLoss
from virreq_training.san import TEMPLATES, Proposals, San, SanConfig
from virreq_training.san_importers import import_clip, import_san
from virreq_training.text import TextModel, embed, pretrained_clip

IMAGES = 255 * torch.rand(2, 3, 96, 160, generator=torch.Generator().manual_seed(0))
STD = open_clip.OPENAI_DATASET_STD
QUERIES, WIDTH, CLIP_WIDTH, HEADS, LAYERS, SPLIT, HIDDEN = 5, 24, 32, 4, 8, 6, 16


def small(patch=16, **changes):
    tower = {"width": CLIP_WIDTH, "layers": LAYERS, "heads": HEADS, "patch": patch}
    return San(SanConfig(tower=tower, width=WIDTH, queries=QUERIES, head_width=HIDDEN, **changes)).eval()


def trainable(**changes):
    with torch.device("meta"):
        return sum(weight.numel() for weight in San(SanConfig(**changes)).parameters() if weight.requires_grad)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("width", "millions"), [(144, 4.2), (192, 6.1), (240, 8.4), (288, 11.1)])
def test_trainable_parameters_match_the_supplement(width, millions):
    assert round(trainable(width=width) / 1e6, 1) == millions


def test_both_published_models_have_the_sizes_in_their_training_logs():
    assert [round(trainable(clip=clip) / 1e6, 2) for clip in ("ViT-B-16", "ViT-L-14-336")] == [8.37, 9.32]


class Paper:
    """In the authors' names. [SLS] tokens go through stock CLIP blocks, in one sequence with CLIP's own."""

    def __init__(self, patch=16, scale=0.5):
        self.patch, self.scale = patch, scale
        self.clip = VisionTransformer(14 * patch, patch, CLIP_WIDTH, LAYERS, HEADS, 4, act_layer=QuickGELU).eval()
        self.vit = timm.models.VisionTransformer(640, embed_dim=WIDTH, depth=8, num_heads=6).eval()
        self.own = nn.ModuleDict(
            {f"fusion_layers/layer_{n}/input_proj/0": nn.LayerNorm(CLIP_WIDTH, 1e-6) for n in range(4)}
            | {f"fusion_layers/layer_{n}/input_proj/1": nn.Conv2d(CLIP_WIDTH, WIDTH, 1) for n in range(4)}
            | {"mask_decoder/bias_scaling": nn.Linear(1, 1)}
        )
        for name, last in (("query", HIDDEN), ("pix", HIDDEN), ("attn", HEADS * HIDDEN)):
            for n, sizes in enumerate([(WIDTH, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, last)]):
                layer = nn.Linear(*sizes) if name == "query" else nn.Conv2d(*sizes, 1)
                self.own[f"mask_decoder/{name}_mlp/layers/{n}"] = layer
        for weight in (*self.clip.parameters(), *self.vit.parameters(), *self.own.parameters()):
            weight += 0.1 * torch.randn_like(weight)
        self.own["mask_decoder/bias_scaling"].weight.fill_(-0.7)  # negative, so that pooling before it would show
        self.queries, self.query_positions = torch.randn(2, 1, QUERIES, WIDTH)
        self.positions, self.background = torch.randn(1, 1600, WIDTH), torch.randn(1, 512)

    def weights(self):
        side = {name.replace("/", "."): each for name, each in self.own.state_dict().items()}
        side |= {f"vit_model.{n}": w for n, w in self.vit.state_dict().items() if n.startswith(("blocks", "patch"))}
        side |= {"query_embed": self.queries, "query_pos_embed": self.query_positions}
        tensors = {f"side_adapter_network.{n}": w for n, w in (side | {"vit_model.pos_embed": self.positions}).items()}
        for name, weight in self.clip.state_dict().items():
            name, owner = name.removeprefix("transformer."), "clip_visual_extractor"
            if name.startswith("resblocks") and (number := int(name.split(".")[1])) >= SPLIT:
                name, owner = name.replace(str(number), str(number - SPLIT), 1), "clip_rec_head"
            tensors[f"{'clip_rec_head' if name.startswith(('ln_post', 'proj')) else owner}.{name}"] = weight
        text = {"bg_embed": self.background, "logit_scale": torch.tensor(4.0), "ln_final.weight": torch.ones(512)}
        return tensors | {f"ov_classifier.{n}": w for n, w in text.items()} | {"criterion.empty_weight": torch.ones(3)}

    def mlp(self, name, x):
        first, second, third = (self.own[f"mask_decoder/{name}_mlp/layers/{n}"] for n in range(3))
        return third(second(first(x).relu()).relu())

    def __call__(self, images):
        mean, std = (torch.tensor(each).view(3, 1, 1) for each in (open_clip.OPENAI_DATASET_MEAN, STD))
        images, clip = (images / 255 - mean) / std, self.clip

        def flat(maps):
            return maps.flatten(2).mT

        def resized(positions, size):
            side = round(positions.shape[1] ** 0.5)
            return flat(interpolate(positions.mT.unflatten(2, (side, side)), size, mode="bicubic"))

        maps = clip.conv1(interpolate(images, [round(side * self.scale) for side in images.shape[2:]], mode="bilinear"))
        coarse, positions = maps.shape[2:], clip.positional_embedding[None]
        first = (clip.class_embedding + positions[:, :1]).expand(len(images), 1, -1)
        self.layers = [clip.ln_pre(torch.cat([first, flat(maps) + resized(positions[:, 1:], coarse)], 1))]
        for block in clip.transformer.resblocks:
            self.layers.append(block(self.layers[-1]))

        maps = self.vit.patch_embed.proj(images)
        grid = maps.shape[2:]
        positions = torch.cat([self.query_positions, resized(self.positions, grid)], 1)
        x = torch.cat([self.queries.expand(len(images), -1, -1), flat(maps)], 1) + positions
        for n, block in enumerate([nn.Identity(), *self.vit.blocks]):
            x = block(x)
            if n < 4:
                norm, conv = (self.own[f"fusion_layers/layer_{n}/input_proj/{part}"] for part in range(2))
                fused = conv(norm(self.layers[2 * n][:, 1:]).mT.unflatten(2, coarse))
                x[:, QUERIES:] += flat(interpolate(fused, grid, mode="bilinear"))
            x = x + positions * (1 <= n <= 7)
        queries, maps = self.mlp("query", x[:, :QUERIES]), x[:, QUERIES:].mT.unflatten(2, grid)
        masks = torch.einsum("bqc,bchw->bqhw", queries, self.mlp("pix", maps))
        bias = torch.einsum("bqc,bnchw->bnqhw", queries, self.mlp("attn", maps).unflatten(1, (HEADS, -1)))
        bias = adaptive_max_pool2d(self.own["mask_decoder/bias_scaling"](bias[..., None])[..., 0].flatten(0, 1), coarse)

        x = torch.cat([self.layers[SPLIT][:, :1].expand(-1, QUERIES, -1), self.layers[SPLIT]], 1)
        table = torch.zeros(len(bias), x.shape[1], x.shape[1])
        table[:, :, :QUERIES] = table[:, :QUERIES, QUERIES] = -100
        table[:, range(QUERIES), range(QUERIES)] = 0
        table[:, :QUERIES, QUERIES + 1 :] = bias.flatten(2)
        self.joint = []
        for block in clip.transformer.resblocks[SPLIT:]:
            self.joint.append(x := block(x, attn_mask=table))
        embeddings = normalize(clip.ln_post(x[:, :QUERIES]) @ clip.proj, dim=2) * np.exp(4)
        return masks, embeddings, (embeddings @ normalize(self.background).T)[..., 0]


def imported(paper, path, weights=None, **changes):
    torch.save({"model": weights or paper.weights(), "iteration": 59_999}, path / "san.pth")
    network = small(paper.patch, **changes)
    assert import_san(network, path / "san.pth")[1].origin == "san.pth"
    return network


@pytest.mark.parametrize(("patch", "scale", "stride"), [(16, 0.5, 32), (14, 0.7, 20)], ids=["base", "large"])
def test_the_authors_layout_computes_what_the_paper_says(tmp_path, patch, scale, stride):
    paper, images = Paper(patch, scale), interpolate(IMAGES, (160, 320))
    network = imported(paper, tmp_path, clip_stride=stride)
    torch.testing.assert_close(tuple(network(images)), paper(images), atol=2e-3, rtol=1e-3)


def test_sls_tokens_leave_clips_own_tokens_unchanged(tmp_path):
    paper = Paper()
    network, seen = imported(paper, tmp_path), []
    paper(IMAGES)
    for block in network.clip.blocks:
        block.register_forward_hook(lambda _, __, tokens: seen.append(tokens))
    gentle = network(IMAGES).embeddings
    network.head.scaling.weight *= -30
    assert not torch.allclose(network(IMAGES).embeddings, gentle, atol=0.1)
    # Plain CLIP's tokens, whatever the [SLS] tokens attend to. Nothing reads the last layer's, so they are not made.
    torch.testing.assert_close(seen, 2 * paper.layers[1:-1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close([x[:, QUERIES:] for x in paper.joint], paper.layers[SPLIT + 1 :], atol=1e-4, rtol=1e-4)


def test_a_file_without_clips_frozen_weights_takes_openais_but_keeps_its_positions(tmp_path, monkeypatch):
    paper, stock = Paper(), nn.Module()
    trained = {n: w.clone() for n, w in paper.weights().items() if not n.startswith("clip") or "positional" in n}
    expected, stock.visual = paper(IMAGES), paper.clip
    stock.visual.positional_embedding.zero_()
    monkeypatch.setattr(san_importers, "pretrained_clip", lambda _: stock)
    torch.testing.assert_close(tuple(imported(paper, tmp_path, trained)(IMAGES)), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ov_classifier.bg_embed": None}, "nothing is missing"),
        ({"clip_rec_head.resblocks.1.ln_1.weight": None}, "blocks.7.norm1.weight is missing"),
        ({"side_adapter_network.query_embed": torch.ones(1, WIDTH, QUERIES)}, "wrong shape"),
        ({"side_adapter_network.extra": torch.ones(1)}, "unexpected"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, change, cause):
    torch.save({n: w for n, w in (Paper().weights() | change).items() if w is not None}, tmp_path / "san.pth")
    network = small()
    before = {name: each.clone() for name, each in network.state_dict().items()}
    with pytest.raises(InputError, match=cause):
        import_san(network, tmp_path / "san.pth")
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


def test_openais_clip_gives_the_same_image_and_text_embeddings(monkeypatch):
    clip, network = pretrained_clip("ViT-B-32"), San(SanConfig(clip="ViT-B-32")).eval()
    monkeypatch.setattr(san_importers, "pretrained_clip", lambda _: clip)
    assert import_clip(network)[0].origin == "OpenAI CLIP ViT-B-32"
    image = torch.randn(1, 3, 224, 224)
    tokens = nn.Sequential(*network.clip.blocks)(network.clip.embed(image, 7, 7))
    found = network.clip.projection(network.clip.last_norm(tokens[:, 0]))
    torch.testing.assert_close(found, clip.encode_image(image), atol=1e-3, rtol=1e-3)

    assert len(set(TEMPLATES)) == 14 and TEMPLATES[-1] == "There is a large {} in the scene."
    sentences = clip.encode_text(open_clip.tokenize([each.format("okapi") for each in TEMPLATES]), normalize=True)
    found = embed(("okapi", "traffic light"), TextModel("ViT-B-32", TEMPLATES))[0]
    torch.testing.assert_close(found, normalize(sentences.mean(0), dim=0))


@pytest.mark.parametrize(
    "switch",
    [
        {"bias_per_head": False},
        {"bias_per_layer": True},
        {"bias_per_head": False, "bias_per_layer": True},
        {"sls": "learned"},
        {"adapter": {}},
    ],
    ids=str,
)
def test_an_ablation_trains_all_its_weights_and_survives_a_checkpoint(switch, tmp_path):
    network = small(**switch)
    biases = (HEADS if switch.get("bias_per_head", True) else 1) * (2 if switch.get("bias_per_layer") else 1)
    with torch.enable_grad():
        proposals = network(IMAGES, readouts=2)
        (proposals.masks.sum() + proposals.nothing.sum()).backward()
    assert network.head.attention[-1].weight.grad.view(biases, HIDDEN, HIDDEN).flatten(1).any(1).all()
    assert all(weight.grad.any() for weight in network.parameters() if weight.requires_grad)
    Checkpoint(network, Knowledge("cat")).save(tmp_path / "san.safetensors")
    loaded = Checkpoint.load(tmp_path / "san.safetensors", "san").network
    torch.testing.assert_close(tuple(loaded(IMAGES)), tuple(each[:, QUERIES:] for each in proposals), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, {"positions": 1}),
        ({"clip_positions": False}, {}),
        ({"clip_rate": 0.1}, {"positions": 1, "class_token": 0.1}),
    ],
)
def test_clip_trains_at_its_own_rate(settings, rates):
    recipe = Recipe(network=small().config, san=settings, optimiser={"head_factor": 1}, steps=1)
    learner = Learner(recipe, None)
    groups = {id(weight): group for group in learner.optimiser().param_groups for weight in group["params"]}
    weights = learner.network.clip.named_parameters(recurse=False)
    assert {name: groups[id(weight)]["factor"] for name, weight in weights if id(weight) in groups} == rates
    side = learner.network.side
    assert [groups[id(each)]["weight_decay"] for each in (side.queries, side.positions, side.patches.weight)] == [
        0,
        0,
        0.01,
    ]


def test_the_ablations_and_the_large_models_pooling_pass_the_parity_gate(tmp_path):
    switches = {"bias_per_head": False, "bias_per_layer": True, "sls": "learned", "adapter": {}}
    network = small(14, clip_stride=20, blocks=4, sizing={"short_side": 96, "long_side": 192}, **switches)
    [graph] = san_graphs.graphs(network, [], int8=False)
    assert list(write_graph(replace(graph, variants={}), tmp_path).variants) == ["fp32"]  # it raises on disagreement


def test_matching_finds_the_cheapest_pairs_where_greed_would_not():
    truth = torch.zeros(2, 8, 8)
    truth[0, :, :4] = truth[1, :, :3] = 1
    masks = torch.full((3, 8, 8), -9.0)
    masks[1, :, :4] = masks[2, :, :6] = 9  # the first of these is the best for both
    assert match(torch.zeros(3, 3), masks, torch.tensor([0, 1]), truth, 4096) == ([1, 2], [1, 0])
    logits = torch.tensor([[0.0, 9, 0], [0, 0, 9], [9, 0, 0]])
    assert match(logits, torch.zeros(3, 8, 8), torch.tensor([0, 1]), truth, 4096) == ([0, 2], [1, 0])


def test_the_losses_of_a_worked_example():
    """Two undecided proposals, twice over. One is matched to a full mask, and the third label was never asked."""
    task = ProposalTask(SanConfig(), SanLoss(points=100), Knowledge(stuff="sky, sea, sand"))
    embeddings = torch.tensor([[np.log(2), 0, 50], [0, 0, 50]], dtype=torch.float).repeat(2, 1)[None]
    proposals = Proposals(torch.zeros(1, 4, 2, 2), embeddings, torch.zeros(1, 4))
    rivals = torch.tensor([True, True, False, True])
    losses = task.losses((proposals, torch.eye(3)), [MaskTargets(torch.tensor([0]), torch.ones(1, 8, 8), rivals)], abs)
    each = {"class": 2 * (np.log(2) + 0.1 * np.log(3)) / 1.1, "mask": 5 * np.log(2), "dice": 5 * (1 - 101 / 151)}
    assert {name: float(loss) / 2 for name, loss in losses.items()} == pytest.approx(each, rel=1e-5)
    empty = MaskTargets(torch.zeros(0, dtype=torch.long), torch.zeros(0, 8, 8), rivals)
    losses = task.losses((proposals, torch.eye(3)), [empty], abs)
    assert (losses["mask"], losses["dice"], losses["class"]) == (0, 0, pytest.approx(2 * np.log(12)))
