"""Taking changes to a tree back."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from virreq_sdk.tree import Node, Scene

MAX_STEPS = 50
_VALUES = ("label", "shape", "score", "origin", "prompt", "parent")
_LISTS = ("requests", "removed", "_children")

_State = dict[Node, dict[str, Any]]


class History:
    """Undo and redo for one scene. Masks are immutable, so a step shares them with the tree."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.past: deque[tuple[_State, int]] = deque(maxlen=MAX_STEPS)  # each with the bytes that only it holds
        self.future: deque[tuple[_State, int]] = deque()

    @contextmanager
    def step(self) -> Iterator[None]:
        """What the block changes is one step. If it raises, the tree is as before."""
        with self.scene.lock:
            before = self._state()
            try:
                yield
            except BaseException:
                self._restore(before)
                raise
            if before != self._state():
                self.past.append(self._weighed(before))
                self.future.clear()

    def undo(self) -> None:
        self._move(self.past, self.future)

    def redo(self) -> None:
        self._move(self.future, self.past)

    @property
    def weight(self) -> int:
        """The bytes of the masks in the tree and in all steps."""
        return sum(self._masks(self._live()).values()) + sum(size for _, size in (*self.past, *self.future))

    def _move(self, source: deque[tuple[_State, int]], target: deque[tuple[_State, int]]) -> None:
        with self.scene.lock:
            if source:
                left = self._state()
                self._restore(source.pop()[0])
                target.append(self._weighed(left))

    def _state(self) -> _State:
        return {
            node: {name: vars(node)[name] for name in _VALUES} | {name: copy(vars(node)[name]) for name in _LISTS}
            for node in self.scene.walk()
        }

    def _live(self) -> _State:
        return {node: vars(node) for node in self.scene.walk()}

    def _restore(self, state: _State) -> None:
        for node in self.scene.walk():
            node.parent = None  # those that the state lacks count as removed
        for node, values in state.items():
            vars(node).update(values)

    def _weighed(self, state: _State) -> tuple[_State, int]:
        live = self._masks(self._live())
        return state, sum(size for mask, size in self._masks(state).items() if mask not in live)

    @staticmethod
    def _masks(state: _State) -> dict[int, int]:
        masks = (mask for each in state.values() for mask in (each["shape"], *(r.shape for r in each["removed"])))
        return {id(mask): mask.bits.nbytes for mask in masks}
