"""`virreq doctor`."""

import json
import platform
from importlib.metadata import version
from pathlib import Path

import typer

from virreq_sdk.backends.diagnosis import device_report
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import complain, options
from virreq_sdk.default_bundle import EXPORT_MODULES, default_folder
from virreq_sdk.errors import VirreqError, require
from virreq_sdk.recognizer import Recognizer


def doctor(
    as_json: options.JsonOption = False, bundle: options.BundleOption = None, device: options.DeviceOption = "auto"
) -> None:
    """Check the installation, a bundle's files and the devices. Nothing is built."""
    facts = {"virreq": version("virreq"), "python": platform.python_version(), "system": platform.platform()}
    problems = []
    try:
        _examine(bundle, device, facts)
    except (VirreqError, OSError) as error:
        problems.append(str(error))
    devices = device_report()
    if as_json:
        print(json.dumps({**facts, "devices": devices, "problems": problems}))
    else:
        for name, fact in {**facts, **devices}.items():
            print(f"{name + ':':<16} {fact}")
    for problem in problems:
        complain(problem)
    raise typer.Exit(1 if problems else 0)


def _examine(folder: str | None, device: str, facts: dict[str, str]) -> None:
    """Add to the facts, up to the first problem."""
    default = folder is None or folder == "default"
    path = default_folder() if default else Path(str(folder))
    facts["bundle"] = str(path)
    if default and not any(path.glob("*")):
        facts["files"] = "none yet: the first request builds the default bundle"
        require(*EXPORT_MODULES, extra="export")
        return
    bundle = Bundle(path)
    facts["families"] = f"{bundle.manifest.type1.family} + {bundle.manifest.type2.family}"
    facts["weights"] = "trained" if bundle.trained else "UNTRAINED: its masks mean nothing"
    size = sum(bundle.file(name).stat().st_size for name in bundle.manifest.files)
    facts["files"] = f"{len(bundle.manifest.files)} files, {size / 1e6:,.0f} MB, all match their hashes"
    facts["device"] = Recognizer.load(path, device).device
