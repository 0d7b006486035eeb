"""`virreq trtexec`."""

import json
import shlex
from typing import Annotated

import typer

from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import complain, options
from virreq_sdk.default_bundle import default_bundle
from virreq_sdk.trtexec import commands, find_trtexec, result_table, run_all


def trtexec(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle's folder, or default.")],
    fp32: Annotated[bool, typer.Option("--fp32", help="Time the portable graphs instead of the fp16 ones.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Time each graph with NVIDIA's trtexec. Where that is missing, print the commands."""
    opened, precision = Bundle(default_bundle() if bundle == "default" else bundle), "fp32" if fp32 else "fp16"
    if not (program := find_trtexec()):
        complain("trtexec is not on the PATH, and pip's TensorRT lacks it. Run these commands where it is installed.")
        wanted = commands(opened, precision=precision)
        print(json.dumps({"commands": wanted}) if as_json else "\n".join(map(shlex.join, wanted.values())))
        return
    results = run_all(opened, program, precision)
    print(json.dumps({"graphs": results}) if as_json else result_table(results))
    failures = [f"{name}: {result['error']}" for name, result in results.items() if "error" in result]
    for failure in failures:
        complain(failure)
    raise typer.Exit(1 if failures else 0)
