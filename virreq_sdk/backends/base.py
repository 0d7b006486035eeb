"""What a backend is: it runs a bundle's graphs, and the steps that turn their outputs into masks."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from virreq_sdk.arrays import Array
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import BundleError, VirreqError
from virreq_sdk.geometry import Size
from virreq_sdk.masks import Mask
from virreq_sdk.partition import Scores, partition
from virreq_sdk.probe_loop import Heads, NumpyProbeLoop, ProbeLoop


class Tensor(Protocol):
    """An array that may live on a device. `np.asarray` brings it to the host. No later run overwrites it."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __array__(self) -> Array: ...


class Graph(Protocol):
    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run on named inputs. Many threads may call at once."""


class Backend(ABC):
    device: str  # as a user would name it: "cpu", "cuda:0"

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._graphs: dict[str, Graph] = {}
        self._loading = threading.Lock()

    @abstractmethod
    def load(self, name: str) -> Graph:
        """Make one of the bundle's graphs ready to run."""

    def graph(self, name: str) -> Graph:
        """The graph, loaded on first use."""
        if name not in self._graphs:
            with self._loading:
                if name not in self._graphs:
                    with self._explained(name, "cannot be loaded"):
                        self._graphs[name] = self.load(name)
        return self._graphs[name]

    def run(self, name: str, /, **inputs: Tensor) -> dict[str, Tensor]:
        with self._explained(name, "failed"):
            return self.graph(name)(inputs)

    @contextmanager
    def _explained(self, name: str, what: str) -> Iterator[None]:
        try:
            yield
        except (VirreqError, OSError, MemoryError):
            raise
        except Exception as error:  # a runtime's errors share no narrower base
            raise BundleError(
                f"the graph {name} of {self.bundle.folder} {what} ({error!s:.300}): "
                "export the bundle again, or upgrade the runtime"
            ) from error

    def partition(self, scores: Scores, within: Mask) -> dict[int, Mask]:
        """See `virreq_sdk.partition.partition`. A GPU backend does the same in a kernel."""
        return partition(scores, within)

    def probe_loop(self, heads: Heads) -> ProbeLoop:
        """The requests on one image's head outputs, which a GPU backend leaves on the device."""
        return NumpyProbeLoop(heads)

    def reserve(self, size: Size) -> None:  # noqa: B027
        """Set memory aside for frames of this size, on a device where allocating would stall one."""
