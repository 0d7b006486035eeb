"""Public layouts. Each import is held to what the weights compute in the layout that they came from."""

import re

import pytest
import safetensors.torch
import timm
import torch
from torch.nn.functional import batch_norm, conv2d, group_norm, interpolate, max_pool2d
from transformers import SegformerConfig, SegformerForImageClassification, SegformerForSemanticSegmentation

from tests.test_networks import Touch
from virreq_sdk.errors import InputError
from virreq_training.condinst import CondInst, CondInstConfig, aligned_upsample
from virreq_training.importers import import_condinst, import_encoder
from virreq_training.segformer import SegFormer, SegFormerConfig

IMAGES = 255 * torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
NORMALISED = (IMAGES / 255 - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
    [0.229, 0.224, 0.225]
).view(3, 1, 1)
NARROW = {"width": 16, "mask_width": 8}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("kind", [SegformerForImageClassification, SegformerForSemanticSegmentation])
def test_mit_from_transformers(kind, tmp_path):
    original = kind(SegformerConfig(initializer_range=0.1)).eval()
    original.save_pretrained(tmp_path)
    assert "segformer.encoder.block.0.0.attention.self.sr.weight" in safetensors.torch.load_file(
        tmp_path / "model.safetensors"
    )
    network = SegFormer(SegFormerConfig()).eval()
    import_encoder(network, tmp_path)
    expected = original.segformer(NORMALISED, output_hidden_states=True).hidden_states
    for found, wanted in zip(network.encoder(IMAGES)[:3], expected, strict=False):
        assert_near(found, wanted)
    assert_near(network.encoder(IMAGES)[3], original.segformer(NORMALISED).last_hidden_state)
    with pytest.raises(InputError, match="wrong shape"):
        import_encoder(SegFormer(SegFormerConfig(encoder="mit_b1")), tmp_path)


def test_imagenet_weights_by_name():
    network = CondInst(CondInstConfig(encoder="resnet18", **NARROW)).eval()
    record = import_encoder(network, "timm/resnet18.a1_in1k", "Apache-2.0")
    assert (record.origin, record.licence) == ("timm/resnet18.a1_in1k", "Apache-2.0")
    original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert_near(network.encoder(IMAGES)[-1], original.forward_features(NORMALISED))


def test_a_timm_model_whose_encoder_renames_its_layers(tmp_path):
    original = timm.create_model("convnext_atto").eval()
    torch.save({"state_dict": original.state_dict()}, tmp_path / "weights.pth")
    network = SegFormer(SegFormerConfig(encoder="convnext_atto")).eval()
    assert import_encoder(network, tmp_path / "weights.pth").origin == "weights.pth"
    assert_near(network.encoder(IMAGES)[-1], original.forward_features(NORMALISED))


class Adelai:
    """CondInst R50 in AdelaiDet's names, as plain functions that draw each weight when they first need it."""

    def __init__(self):
        self.weights = {"mask_head.sizes_of_interest": torch.ones(5), "mask_head._iter": torch.zeros(1)}

    def get(self, name, *shape, mean=0.0, deviation=0.1):
        return self.weights.setdefault(name, mean + deviation * torch.randn(shape))

    def conv(self, name, x, outputs, kernel, stride=1, bias=True):
        weight = self.get(f"{name}.weight", outputs, x.shape[1], kernel, kernel, deviation=x.shape[1] ** -0.5 / kernel)
        return conv2d(x, weight, self.get(f"{name}.bias", outputs) if bias else None, stride, kernel // 2)

    def normed(self, name, x, *shape, norm=None):
        x, parts = self.conv(name, x, *shape, bias=False), {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return batch_norm(x, *(self.get(f"{norm or name + '.norm'}.{p}", x.shape[1], mean=m) for p, m in parts.items()))

    def pyramid(self, rgb):
        x = rgb.flip(1) - torch.tensor([103.53, 116.28, 123.675]).view(3, 1, 1)
        x, maps = max_pool2d(self.normed("backbone.bottom_up.stem.conv1", x, 64, 7, 2).relu(), 3, 2, 1), {}
        for stage, blocks in zip(range(2, 6), (3, 4, 6, 3), strict=True):
            for block in range(blocks):
                name, width = f"backbone.bottom_up.res{stage}.{block}", 16 << stage
                stride = 2 if stage > 2 and not block else 1
                y = self.normed(f"{name}.conv2", self.normed(f"{name}.conv1", x, width, 1, stride).relu(), width, 3)
                shortcut = x if block else self.normed(f"{name}.shortcut", x, 4 * width, 1, stride)
                maps[stage] = x = (self.normed(f"{name}.conv3", y.relu(), 4 * width, 1) + shortcut).relu()
        levels, above = [], 0
        for stage in (5, 4, 3):
            x = self.conv(f"backbone.fpn_lateral{stage}", maps[stage], 16, 1) + above
            levels.insert(0, self.conv(f"backbone.fpn_output{stage}", x, 16, 3))
            above = interpolate(x, scale_factor=2)
        p6 = self.conv("backbone.top_block.p6", levels[-1], 16, 3, 2)
        return [*levels, p6, self.conv("backbone.top_block.p7", p6.relu(), 16, 3, 2)]

    def tower(self, name, x):
        for layer in (0, 3, 6, 9):
            affine = self.get(f"{name}.{layer + 1}.weight", 16, mean=1), self.get(f"{name}.{layer + 1}.bias", 16)
            x = group_norm(self.conv(f"{name}.{layer}", x, 16, 3), 2, *affine).relu()
        return x

    def __call__(self, rgb):
        levels, head, outputs = self.pyramid(rgb), "proposal_generator.fcos_head", []
        for level, x in enumerate(levels):
            classes, boxes = self.tower(f"{head}.cls_tower", x), self.tower(f"{head}.bbox_tower", x)
            self.conv(f"{head}.cls_logits", classes, 80, 3)
            distances = self.conv(f"{head}.bbox_pred", boxes, 4, 3) * self.get(
                f"{head}.scales.{level}.scale", 1, mean=1
            )
            others = self.conv(f"{head}.ctrness", boxes, 1, 3), self.conv("controller", boxes, 169, 3)
            outputs.append([each.flatten(2) for each in (classes, distances.relu(), *others)])

        def layer(name, x):
            return self.normed(f"mask_branch.{name}.0", x, 8, 3, norm=f"mask_branch.{name}.1").relu()

        p3, p4, p5 = (layer(f"refine.{level}", levels[level]) for level in range(3))
        x = p3 + aligned_upsample(p4, 2) + aligned_upsample(p5, 4)
        for index in range(4):
            x = layer(f"tower.{index}", x)
        by_cell = [torch.cat(parts, dim=2).mT.squeeze(2) for parts in zip(*outputs, strict=True)]
        return [*by_cell, self.conv("mask_branch.tower.4", x, 8, 1)]


def test_condinst_from_adelaidet(tmp_path):
    original, path = Adelai(), tmp_path / "condinst.pth"
    expected = original(IMAGES)
    torch.save({"model": original.weights, "iteration": 1}, path)
    network = CondInst(CondInstConfig(stride_first=True, **NARROW)).eval()
    assert "non-commercial" in import_condinst(network, path).licence
    for found, wanted in zip(network(IMAGES), expected, strict=True):
        assert_near(found, wanted)

    # The shapes fit either placement of the stride, so only the config can prevent a mix-up.
    with pytest.raises(InputError, match="set stride_first to true"):
        import_condinst(CondInst(CondInstConfig(**NARROW)), path)
    with pytest.raises(InputError, match="set stride_first to false"):
        import_encoder(network, path)

    before = network.controller.bias.clone()
    del original.weights["backbone.top_block.p7.bias"]
    torch.save(original.weights | {"controller.bias": torch.zeros(169)}, path)
    with pytest.raises(InputError, match=re.escape("pyramid.p7.bias is missing")):
        import_condinst(network, path)
    assert torch.equal(network.controller.bias, before)


def test_bad_files_are_refused_by_name(tmp_path):
    network = SegFormer(SegFormerConfig())
    torch.save({"model": Touch(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    (tmp_path / "empty.pth").touch()
    for name, cause in {
        "code": "run code",
        "list": "not a mapping",
        "empty": "not a whole",
        "absent": "no file",
    }.items():
        with pytest.raises(InputError, match=rf"{name}\.pth .*{cause}"):
            import_encoder(network, tmp_path / f"{name}.pth")
    assert not (tmp_path / "ran").exists()
