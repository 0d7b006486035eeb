"""Writes a bundle from two families' sources. Nothing appears at its path unless every graph passed the gate."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from virreq_export import parity
from virreq_export.sources import ExportedFamily, FamilySource, GraphSource
from virreq_export.tracing import trace
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle, GraphEntry, Manifest
from virreq_sdk.files import PathLike, new_folder, sha256
from virreq_sdk.knowledge import PRESETS, Knowledge
from virreq_sdk.recognizer import Recognizer

Report = Callable[[str], None]  # told what is being done
Load = Callable[[], FamilySource | ExportedFamily]


def write_bundle(
    out: PathLike, type1: Load, type2: Load, report: Report = lambda _: None, *, refiner: Load | None = None
) -> None:
    """The sources are loaded only once `out` is known to be free."""
    with new_folder(out) as folder:
        report("Loading the weights")
        families = [load() for load in (type1, type2, refiner) if load]
        sources = [family for family in families if isinstance(family, FamilySource)]
        manifest = Manifest(type1=families[0].entry, type2=families[1].entry, text_encoders={}, graphs={}, files={})
        manifest.refiner = families[2].entry if refiner else None
        for family in families:
            if isinstance(family, ExportedFamily):
                report(f"Copying {family.entry.family} from {family.bundle.folder}")
                _copy_family(family, manifest, folder)
        for source in sources:
            manifest.graphs |= {graph.name: write_graph(graph, folder, report) for graph in source.graphs}
        for text in (source.text for source in sources):
            if text and text.name not in manifest.text_encoders:
                manifest.text_encoders[text.name] = text.entry
            if text and text.graph.name not in manifest.graphs:  # encoders that differ only in templates share one
                manifest.graphs[text.graph.name] = write_graph(text.graph, folder, report)
                (folder / str(text.entry.tokenizer)).write_text(text.tokenizer, encoding="utf-8")
                if text.token_vectors is not None:
                    np.save(folder / str(text.entry.token_vectors), text.token_vectors)
        new = [path for path in sorted(folder.iterdir()) if path.name not in manifest.files]
        manifest.files |= {path.name: sha256(path) for path in new}
        manifest.save(folder)

        report("Embedding the presets' names")
        recognizer = Recognizer(CpuBackend(Bundle(folder)))
        for opened, family in zip((recognizer.type1, recognizer.type2), families[:2], strict=True):
            if isinstance(family, FamilySource) and family.prompts:
                opened.texts.store(family.prompts)
        for knowledge in (*map(Knowledge.load, PRESETS), *(each for s in sources for each in s.vocabularies)):
            recognizer.embed(knowledge)


def _copy_family(family: ExportedFamily, manifest: Manifest, folder: Path) -> None:
    """Add a family's graphs and its text encoder to the manifest, and their files to the folder."""
    bundle, encoder = family.bundle, family.entry.text_encoder
    graphs = [name for name in bundle.manifest.graphs if name.startswith(f"{family.entry.family}.")]
    files: list[str | None] = []
    if encoder and encoder not in manifest.text_encoders:
        text = manifest.text_encoders[encoder] = bundle.manifest.text_encoders[encoder]
        graphs += filter(None, [text.graph])
        files += [text.embeddings, text.tokenizer, text.token_vectors]
    for name in graphs:
        manifest.graphs[name] = bundle.graph(name)
        files += bundle.graph(name).variants.values()
    for name in filter(None, files):
        bundle.copy_file(name, folder)
        manifest.files[name] = bundle.manifest.files[name]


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
