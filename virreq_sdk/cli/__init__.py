"""The `virreq` command. Each module in `commands` is one subcommand; other packages add theirs as entry points."""

import importlib
import pkgutil
import sys
from importlib.metadata import entry_points

import typer

from virreq_sdk.cli import commands
from virreq_sdk.errors import VirreqError


def build_app(wanted: str | None = None) -> typer.Typer:
    """Only the wanted subcommand is imported, if there is one of that name."""
    points = {point.name: (point.module, point.attr) for point in entry_points(group="virreq.commands")}
    own = {
        found.name: (f"{commands.__name__}.{found.name}", found.name)
        for found in pkgutil.iter_modules(commands.__path__)
    }
    known = points | own
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Visual recognition by request: name things or click on them, and get a tree of masks.")(
        lambda: None
    )
    for name in [wanted] if wanted in known else sorted(known):
        module, function = known[name]
        app.command(name)(getattr(importlib.import_module(module), function))
    return app


def main() -> None:
    try:
        build_app(next(iter(sys.argv[1:]), None))()
    except (VirreqError, OSError) as error:
        sys.exit(f"virreq: {error}")
