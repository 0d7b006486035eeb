"""Writes a bundle from two families' sources. Nothing appears at its path unless every graph passed the gate."""

from collections.abc import Callable
from pathlib import Path

import onnx

from virreq_export import parity
from virreq_export.sources import FamilySource, GraphSource
from virreq_export.tracing import trace
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle, GraphEntry, Manifest
from virreq_sdk.files import PathLike, new_folder, sha256
from virreq_sdk.knowledge import PRESETS, Knowledge
from virreq_sdk.recognizer import Recognizer

Report = Callable[[str], None]  # told what is being done


def write_bundle(
    out: PathLike, type1: Callable[[], FamilySource], type2: Callable[[], FamilySource], report: Report = lambda _: None
) -> None:
    """The sources are loaded only once `out` is known to be free."""
    with new_folder(out) as folder:
        report("Loading the weights")
        families = type1(), type2()
        texts = {family.text.name: family.text for family in families if family.text}
        graphs = [*(graph for family in families for graph in family.graphs), *(text.graph for text in texts.values())]
        entries = {graph.name: write_graph(graph, folder, report) for graph in graphs}
        for text in texts.values():
            (folder / str(text.entry.tokenizer)).write_text(text.tokenizer, encoding="utf-8")
        Manifest(
            type1=families[0].entry,
            type2=families[1].entry,
            text_encoders={name: text.entry for name, text in texts.items()},
            graphs=entries,
            files={path.name: sha256(path) for path in sorted(folder.iterdir())},
        ).save(folder)

        report("Embedding the presets' names")
        recognizer = Recognizer(CpuBackend(Bundle(folder)))
        for family, source in zip((recognizer.type1, recognizer.type2), families, strict=True):
            if source.prompts:
                family.texts.store(source.prompts)
        for knowledge in (*map(Knowledge.load, PRESETS), *families[0].vocabularies, *families[1].vocabularies):
            recognizer.embed(knowledge)


def write_graph(source: GraphSource, folder: Path, report: Report = lambda _: None) -> GraphEntry:
    """Write a graph's portable source and its variants, and hold each to PyTorch."""
    report(f"Exporting {source.name}")
    files = {precision: f"{source.name}.{precision}.onnx" for precision in ("fp32", *source.variants)}
    onnx.save(trace(source), folder / files["fp32"])
    expected = parity.expected_outputs(source)
    for precision, name in files.items():
        if precision in source.variants:
            report(f"Deriving {source.name} in {precision}")
            portable = onnx.load(folder / files["fp32"])
            onnx.save(source.variants[precision](portable, source.calibration), folder / name)
        error = parity.check(source, folder / name, precision, expected)
        report(f"{source.name} in {precision} agrees with PyTorch (relative error {error:.1g})")
    return GraphEntry(variants=files, inputs=dict(source.inputs))
