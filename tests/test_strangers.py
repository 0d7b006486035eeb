"""A stranger's bundle cannot reach outside its folder. test_tree.py has the same for trees."""

import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.bundles import load_untrained
from virreq_sdk import BundleError, Knowledge, trtexec
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.backends.graph_files import self_contained
from virreq_sdk.bundle import Bundle, FamilyEntry, GraphEntry, Manifest
from virreq_sdk.files import sha256

PRIVATE = b"private!"


def bundle_reading(tmp_path, location):
    """Its one graph returns eight bytes of the file at `location`, or without one its own."""
    folder = tmp_path / "bundle"
    folder.mkdir()
    (tmp_path / "private").write_bytes(PRIVATE)
    (folder / "link").symlink_to("../private")
    tensor = onnx.numpy_helper.from_array(np.zeros(8, np.uint8), "allocation")
    if location:
        onnx.external_data_helper.set_external_data(tensor, location.format(tmp_path), 0, 8)
        tensor.ClearField("raw_data")
    output = onnx.helper.make_tensor_value_info("out", onnx.TensorProto.UINT8, [8])
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Identity", [tensor.name], ["out"])], "g", [], [output], [tensor]
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    (folder / "g.onnx").write_bytes(model.SerializeToString())
    family, graphs = FamilyEntry(family="none"), {"g": GraphEntry(variants={"fp32": "g.onnx"}, inputs={})}
    files = {"g.onnx": sha256(folder / "g.onnx")}
    Manifest(type1=family, type2=family, text_encoders={}, graphs=graphs, files=files).save(folder)
    return Bundle(folder)


@pytest.mark.parametrize("location", ["../private", "{}/private", "link"])
def test_a_graph_cannot_read_a_file_outside(location, tmp_path, monkeypatch):
    bundle = bundle_reading(tmp_path, location)
    with pytest.raises(BundleError, match=r"(?i)external data|another file"):
        CpuBackend(bundle).run("g")
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    for use in (lambda: CpuBackend(bundle).run("g"), lambda: trtexec.commands(bundle)):
        with pytest.raises(BundleError, match="keeps weights in another file"):
            use()


def test_a_graph_with_its_own_weights_passes(tmp_path):
    bundle = bundle_reading(tmp_path, None)
    assert self_contained(bundle, "g", "fp32").name == "g.onnx" and not CpuBackend(bundle).run("g")["out"].any()


@pytest.mark.parametrize("name", ["../private", "{}/private", "link"])
def test_a_manifest_cannot_name_a_file_outside(name, tmp_path):
    bundle, name = bundle_reading(tmp_path, None), name.format(tmp_path)
    bundle.manifest.files[name] = sha256(tmp_path / "private")
    for use in (lambda: bundle.file(name), lambda: bundle.copy_file(name, tmp_path / "copy")):
        with pytest.raises(BundleError, match="outside its folder"):
            use()


def test_a_manifest_is_not_read_or_replaced_through_a_link(tmp_path):
    manifest = bundle_reading(tmp_path, None).folder / "manifest.json"
    manifest.symlink_to(manifest.rename(tmp_path / "another.json"))
    with pytest.raises(BundleError, match="outside its folder"):
        Bundle(manifest.parent)


def test_embeddings_are_not_written_through_a_link(tiny_bundle, tmp_path):
    first, second = (shutil.copytree(tiny_bundle, tmp_path / name, copy_function=os.link) for name in "ab")
    load_untrained(first).embed(Knowledge("okapi"))
    (tmp_path / "private").write_bytes(PRIVATE)
    (second / next(first.glob("embeddings.*")).name).symlink_to("../private")
    with pytest.raises(BundleError, match="outside its folder"):
        load_untrained(second).embed(Knowledge("okapi"))
    assert (tmp_path / "private").read_bytes() == PRIVATE
