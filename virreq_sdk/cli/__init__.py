"""The `virreq` command. Each module in `commands` is one subcommand; other packages add theirs as entry points."""

import importlib
import io
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from virreq_sdk.cli import commands
from virreq_sdk.errors import VirreqError, one_line


def build_app(wanted: str | None = None) -> typer.Typer:
    """Only the wanted subcommand is imported, if there is one of that name."""
    points = {point.name: (point.module, point.attr) for point in entry_points(group="virreq.commands")}
    own = {
        found.name: (f"{commands.__name__}.{found.name}", found.name)
        for found in pkgutil.iter_modules(commands.__path__)
    }
    known = points | own
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_virreq)
    for name in [wanted] if wanted in known else sorted(known):
        module, function = known[name]
        app.command(name)(getattr(importlib.import_module(module), function))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"virreq {version('virreq')}")
        raise typer.Exit


def _virreq(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Visual recognition by request: name things or click on them, and get a tree of masks."""


def complain(problem: object) -> None:
    """One line on stderr."""
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}"
    print(f"virreq: {one_line(str(problem))}", file=sys.stderr)


def run(arguments: Sequence[str]) -> int:
    """Run a command line. The status is 0, 1 for an error, 2 for wrong usage, or 130 if interrupted."""
    wanted = arguments[0] if arguments else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            return build_app(wanted)(list(arguments or ["--help"]), prog_name="virreq", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "virreq")
        complain(f"{error.format_message().rstrip('.')}. See `{command} --help`".replace("?.", "?"))
        return error.exit_code
    except (VirreqError, OSError) as error:
        complain(error)
    except MemoryError:
        complain("out of memory: try a smaller image or fewer labels")
    return 1


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot hold a tree's lines otherwise
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
