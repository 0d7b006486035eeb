"""What both GPU backends share: the kernels."""

from virreq_sdk.backends.base import Backend
from virreq_sdk.bundle import Bundle
from virreq_sdk.cuda.device import Gpu
from virreq_sdk.cuda.partition import partition
from virreq_sdk.cuda.probe_loop import MASK_BATCH, CudaProbeLoop
from virreq_sdk.geometry import Size
from virreq_sdk.masks import Mask
from virreq_sdk.partition import Scores
from virreq_sdk.probe_loop import Heads, ProbeLoop

PRECISION = "fp16"  # of the graphs that a GPU runs, where the bundle has them


class GpuBackend(Backend):
    def __init__(self, bundle: Bundle, gpu: Gpu, kind: str) -> None:
        super().__init__(bundle)
        self.gpu = gpu
        self.device = f"{kind}:{gpu.index}"

    def partition(self, scores: Scores, within: Mask) -> dict[int, Mask]:
        return partition(self.gpu, scores, within)

    def probe_loop(self, heads: Heads) -> ProbeLoop:
        return CudaProbeLoop(self.gpu, heads)

    def reserve(self, size: Size) -> None:
        """The sizes that a frame needs depend on what it shows, up to a batch of bitmaps or a float for each pixel."""
        pixels = size[0] * size[1]
        with self.gpu.work():
            self.gpu.memory.stock(MASK_BATCH * pixels // 8, copies=3)
            self.gpu.pinned.stock(4 * pixels, copies=3)
