"""Frees the pixels and features of scenes that nobody holds any more.

Parents and children refer to each other, so only the garbage collector frees a scene. It counts objects, not bytes,
and would let gigabytes of abandoned scenes pile up in a loop over images.
"""

import gc
import weakref

SLACK = 144 << 20  # bytes that may pile up between collections

_weights: dict[int, int] = {}  # by the owner's id; no lock, since a finaliser may run while one is held
_in_use = 0


def weigh(owner: object, size: int) -> None:
    """Note how many bytes an object keeps alive."""
    if id(owner) not in _weights:
        weakref.finalize(owner, _weights.pop, id(owner))
    _weights[id(owner)] = size


def reclaim() -> None:
    """Collect, if the weight has grown by more than the slack since it was last known to be in use."""
    global _in_use
    total = sum(_weights.copy().values())
    if total > _in_use + SLACK:
        gc.collect()
        _in_use = sum(_weights.copy().values())
    else:
        _in_use = min(_in_use, total)
