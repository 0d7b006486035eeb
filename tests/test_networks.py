"""The two networks in PyTorch, and their checkpoints."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import conv2d, cosine_similarity, interpolate, normalize

from virreq_sdk import Knowledge
from virreq_sdk.bundle import Weights
from virreq_sdk.errors import InputError
from virreq_sdk.probe_loop import level_shapes
from virreq_training.checkpoint import Checkpoint, build_network
from virreq_training.condinst import CondInst, CondInstConfig, aligned_upsample, mask_logits
from virreq_training.segformer import SegFormer, SegFormerConfig

SMALL = {
    "segformer": SegFormerConfig(decoder_width=8, channels=16),
    "condinst": CondInstConfig(encoder="resnet18", width=16, tower_layers=1, mask_width=8, mask_layers=1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def skeleton(config):
    with torch.device("meta"):
        return build_network(config)


@pytest.mark.parametrize(("size", "millions"), list(enumerate([3.4, 13.1, 24.2, 44.0, 60.8, 81.4])))
def test_mit_has_the_sizes_in_the_segformer_paper(size, millions):
    assert count(skeleton(SegFormerConfig(encoder=f"mit_b{size}")).encoder) / 1e6 == pytest.approx(millions, abs=0.1)


@pytest.mark.parametrize(
    ("depth", "published", "features"), [(18, 11_689_512, 512), (50, 25_557_032, 2048), (101, 44_549_160, 2048)]
)
def test_resnets_have_their_published_sizes_less_the_classifier(depth, published, features):
    assert count(skeleton(CondInstConfig(encoder=f"resnet{depth}")).encoder) == published - 1000 * (features + 1)


def test_the_heads_have_the_papers_layers():
    network = skeleton(SegFormerConfig())
    assert count(network.decoder) == (32 + 64 + 160 + 256) * 256 + 1024 * 256 + 9 * 256 * 512 + 2 * (5 * 256 + 512)
    assert count(network.text_projection) == 4 * 513 * 512

    network, conv = skeleton(CondInstConfig()), 9 * 256 + 1
    pyramid = (513 + 1025 + 2049) * 256 + 5 * conv * 256
    towers, outputs = 8 * (conv + 2) * 256, (4 + 1 + 169) * conv + 5
    masks = 3 * (9 * 256 + 2) * 128 + 4 * (9 * 128 + 2) * 128 + 129 * 8
    assert count(network) - count(network.encoder) == pyramid + towers + outputs + masks + 513 * 257 + 1


def test_the_decoder_equals_the_papers_concatenation():
    network = SegFormer(SMALL["segformer"]).eval()
    decoder, images, embeddings = network.decoder, 255 * torch.rand(2, 3, 64, 96), normalize(torch.randn(3, 512))
    stages = [lateral(x) for lateral, x in zip(decoder.laterals, network.encoder(images), strict=True)]
    joined = torch.cat([interpolate(x, size=(16, 24), mode="bilinear") for x in stages], dim=1)
    features = decoder.output(decoder.norm(conv2d(joined, torch.cat([mix.weight for mix in decoder.mixes], 1))).relu())
    texts = network.text_projection(embeddings)[None, :, :, None, None]
    logits = network(images, embeddings)
    torch.testing.assert_close(
        logits[:, 1:], cosine_similarity(features[:, None], texts, dim=2) / 0.07, atol=1e-3, rtol=0
    )
    assert not logits[:, 0].any()


@pytest.mark.parametrize(("encoder", "stride"), [("resnet18", 8), ("mobilenetv3_small_100", 16), ("convnext_atto", 4)])
def test_a_timm_encoder_takes_mits_place(encoder, stride):
    network = SegFormer(SegFormerConfig(encoder=encoder, decoder_width=8, channels=16, stride=stride))
    logits = network(255 * torch.rand(2, 3, 64, 96), normalize(torch.randn(3, 512)))
    assert logits.shape == (2, 4, 64 // stride, 96 // stride)
    logits.square().sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("encoder", ["resnet19", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_an_unfit_encoder_is_refused_by_name(encoder):
    with pytest.raises(InputError, match=encoder):
        skeleton(SegFormerConfig(encoder=encoder))


def test_condinst_has_the_loops_cells_and_starts_at_the_prior():
    network = CondInst(SMALL["condinst"])
    outputs, cells = network(255 * torch.rand(2, 3, 96, 160)), level_shapes((160, 96)).prod(axis=1).sum()
    shapes = [(2, cells, 16), (2, cells, 4), (2, cells), (2, cells, 169), (2, 8, 12, 20)]
    assert [output.shape for output in outputs] == shapes
    assert network.queries(normalize(torch.randn(3, 512)))[1].tolist() == pytest.approx([-math.log(99)] * 3)
    with pytest.raises(InputError, match="multiples of 32"):
        network(torch.zeros(1, 3, 100, 160))


@pytest.mark.parametrize(("cells", "factor"), [(1, 2), (5, 2), (3, 4)])
def test_aligned_upsampling_reads_the_stated_positions(cells, factor):
    positions = np.clip((np.arange(cells * factor) - factor / 2) / factor, 0, cells - 1)
    ramp = torch.arange(cells) + 10.0 * torch.arange(cells)[:, None]
    np.testing.assert_allclose(aligned_upsample(ramp, factor), positions + 10 * positions[:, None], atol=1e-5)


def test_the_mask_head_takes_no_cells():
    assert mask_logits(torch.ones(8, 4, 6), torch.ones(0, 169), torch.ones(0, 2), torch.ones(0)).shape == (0, 8, 12)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "net.safetensors"
    Checkpoint(SegFormer(SMALL["segformer"]), Knowledge("car")).save(path)
    return path


@pytest.mark.parametrize("family", SMALL)
def test_a_checkpoint_comes_back_as_it_was(family, tmp_path):
    network = build_network(SMALL[family]).to(memory_format=torch.channels_last)
    knowledge, weights = Knowledge("café|bar[door*], no", "3"), (Weights(origin="somewhere", licence="MIT"),)
    Checkpoint(network, knowledge, weights, trained=False).save(tmp_path / "net")
    loaded = Checkpoint.load(tmp_path / "net", family)
    assert (loaded.network.config, loaded.knowledge, loaded.weights) == (SMALL[family], knowledge, weights)
    assert not loaded.trained and not loaded.network.training
    torch.testing.assert_close(loaded.network.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: tensors.pop("log_scale"), "log_scale is missing"),
        (lambda tensors, header: tensors.update(extra=torch.ones(1)), "extra is unexpected"),
        (lambda tensors, header: tensors["log_scale"].fill_(math.nan), "log_scale is not finite"),
        (lambda tensors, header: header["config"].update(channels=17), "decoder.output.* wrong shape"),
        (lambda tensors, header: header["config"].update(colour=1), "colour"),
        (lambda tensors, header: header["config"].update(encoder="local-dir:weights"), "encoder: String should match"),
        (lambda tensors, header: header.update(format_version=2, config=None), "version 2, newer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(saved, tmp_path, damage, message):
    tensors = safetensors.torch.load(saved.read_bytes())
    with safetensors.safe_open(saved, "pt") as file:
        header = json.loads(file.metadata()["virreq"])
    damage(tensors, header)
    safetensors.torch.save_file(tensors, tmp_path / "bad", {"virreq": json.dumps(header)})
    with pytest.raises(InputError, match=f"bad cannot be used: .*{message}"):
        Checkpoint.load(tmp_path / "bad")


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_refused_by_name(saved, tmp_path):
    torch.save({"model": Touch(tmp_path / "ran")}, tmp_path / "pickle")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "bare")
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:-10])
    for name, cause in {"pickle": "run code", "bare": "no virreq config", "cut": "whole", "absent": "no such"}.items():
        with pytest.raises(InputError, match=f"{name} cannot be used: .*{cause}"):
            Checkpoint.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"net\.safetensors .* segformer network, where a condinst"):
        Checkpoint.load(saved, "condinst")
