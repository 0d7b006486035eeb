"""The default bundle's place in the user's cache, and its first build."""

import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from virreq_sdk.bundle import MANIFEST
from virreq_sdk.errors import BundleError, require
from virreq_sdk.files import cache_folder

RECIPE = 2  # raised whenever the default bundle's graphs or settings change
EXPORT_MODULES = ("torch", "onnx", "onnxscript", "open_clip", "transformers", "skimage")


def default_folder() -> Path:
    return cache_folder() / f"default-{RECIPE}"


def default_bundle() -> Path:
    """The folder of the default bundle. If it is not there yet, another process builds it, so torch stays out."""
    folder = default_folder()
    if any(folder.glob("*")):  # a build appears whole, so only a broken copy or a cleaner leaves part of one
        if not (folder / MANIFEST).is_file():
            raise BundleError(f"the default bundle {folder} has no {MANIFEST}: delete the folder, or copy it again")
        return folder
    require(*EXPORT_MODULES, extra="export")
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another process, which is building the default bundle.", file=sys.stderr)
        lock.acquire()
    try:
        if not (folder / MANIFEST).is_file():
            _build(folder)
    finally:
        lock.release()
    return folder


def _build(folder: Path) -> None:
    for draft in folder.parent.glob(f".{folder.name}.*.draft"):  # left by a build that was killed
        shutil.rmtree(draft, ignore_errors=True)
    print(f"Building the default bundle in {folder}. This is done once, and takes a few minutes.", file=sys.stderr)
    # The builder shows progress on stderr and names a failure on stdout. It stops when its stdin closes, so it does
    # not outlive this process and the lock.
    command = [sys.executable, "-m", "virreq_export.first_build", str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder.parent) as builder:
        assert builder.stdout
        lines = builder.stdout.read().decode(errors="replace").strip().splitlines()
        if builder.wait():
            cause = lines[-1] if lines else f"the builder stopped with status {builder.returncode}"
            raise BundleError(f"the default bundle could not be built: {cause}")
