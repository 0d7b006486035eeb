"""`virreq knowledge`."""

import json
from pathlib import Path
from typing import Annotated

import typer
import yaml

from virreq_sdk.cli.dataset_options import DatasetArgument, FormatOption, ImagesOption, SplitOption, check_output
from virreq_sdk.cli.options import JsonOption, KnowledgeOption
from virreq_sdk.formats.census import derive_knowledge
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.vocabulary import Vocabulary


def knowledge(
    dataset: DatasetArgument,
    min_count: Annotated[int, typer.Option(min=1, help="Keep the parts with this many masks. The paper: 100.")] = 1,
    out: Annotated[Path | None, typer.Option(help="A YAML or JSON file to write. Default: print YAML.")] = None,
    format: FormatOption = None,
    split: SplitOption = None,
    images: ImagesOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Derive a knowledge base from a dataset's annotations."""
    opened = open_dataset(dataset, format=format, split=split, knowledge=knowledge, images=images)
    check_output(out, (".yaml", ".yml", ".json"), opened, knowledge)
    derived, counts = derive_knowledge(opened, min_count)
    if out:
        derived.save(out)
    if as_json:
        print(json.dumps({**derived.to_dict(), "counts": {"/".join(path): n for path, n in counts.most_common()}}))
    elif not out:
        print(yaml.safe_dump(derived.to_dict(), sort_keys=False, allow_unicode=True), end="")
    kept = len(Vocabulary(derived).countable)
    typer.echo(f"Kept {kept} of the {len(counts)} labels in {len(opened):,} images.", err=True)
