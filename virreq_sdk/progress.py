"""Progress on stderr, so that stdout holds only results."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Item = TypeVar("Item")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Show a bar with the time left, on a terminal."""
    console = Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        yield from items
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Results that go to the same terminal are printed above the bar, not through it.
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total=total, description=escape(description))


@contextmanager
def steps() -> Iterator[Callable[[str], None]]:
    """Yield a function that announces each step of a long job: in a spinner on a terminal, else as a line."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        yield console.print
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as spinner:
        task = spinner.add_task("")
        yield lambda step: spinner.update(task, description=step)
