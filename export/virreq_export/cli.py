"""`virreq export`. This module stays light, since `virreq --help` imports it."""


def export() -> None:
    """Make a bundle."""
