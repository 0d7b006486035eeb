"""The kernels' own source, run on the CPU by the real launchers, against the NumPy code."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.synthetic import synthetic_scene
from tests.gpu import fake_driver
from virreq_sdk import DeviceError, InputError
from virreq_sdk.cuda import compiler, device, opening, pool
from virreq_sdk.cuda.partition import partition as cuda_partition
from virreq_sdk.cuda.probe_loop import MASK_BATCH, CudaProbeLoop
from virreq_sdk.cuda.self_check import loop_faults, random_case
from virreq_sdk.geometry import Box
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.partition import OTHERS, Scores, partition
from virreq_sdk.probe_loop import MAX_CANDIDATES, MAX_INSTANCES, NumpyProbeLoop, Probes, Queries, grid_points


@pytest.fixture
def tight(gpu, monkeypatch):
    """A GPU whose buffers are not rounded up, so that an overrun meets the guard page."""
    monkeypatch.setattr(pool, "size_class", lambda nbytes: max(8, -(-nbytes // 8) * 8))
    monkeypatch.setattr(device, "SMALLEST", 8)
    return gpu


def case(seed=0, size=(100, 70), image=(100, 70), channels=16, queries=3, probes=40):
    return random_case(np.random.default_rng(seed), size, image, channels, queries, probes)


def loops(gpu, heads):
    return CudaProbeLoop(gpu, heads), NumpyProbeLoop(heads)


def assert_same_order(found, expected):
    assert (found.cells.tolist(), found.queries.tolist()) == (expected.cells.tolist(), expected.queries.tolist())


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90", "sm_120"])
def test_every_kernel_compiles(driver, architecture):
    program = compiler.source()
    code = compiler.cubin(program, architecture)
    names = compiler.signatures(program)
    assert len(names) == program.count("__global__")
    assert code.startswith(b"\x7fELF") and all(f".text.{name}".encode() in code for name in names)


def test_cubins_are_cached_and_a_damaged_one_is_replaced(kernel_library, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRREQ_CACHE", str(tmp_path))
    program = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    code = compiler.cubin(program, "sm_90")
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiler.cubin(program, "sm_90") == code
    assert compiler.cubin(program.replace("1", "2"), "sm_90") != code
    monkeypatch.setattr(compiler, "_compile", None)
    assert compiler.cubin(program, "sm_90") == code


def test_a_gpu_that_nvrtc_does_not_know_is_named(driver):
    with pytest.raises(DeviceError, match=r"sm_30 .*gpu-architecture.*install an NVRTC"):
        compiler.cubin(compiler.source(), "sm_30")


@pytest.mark.parametrize(
    ("right", "wrong", "step"),
    [
        ("logit > best", "logit < best", "picks"),
        ("common <= NMS_IOU", "common <= 100 * NMS_IOU", "instances"),
        ("(row + 0.5f)", "(row + 1.5f)", "masks"),
        ("score > best", "score < best", "regions"),
    ],
)
def test_a_faulty_kernel_is_refused_at_load(driver, tmp_path, right, wrong, step):
    assert compiler.source().count(right) == 1
    driver.library = fake_driver.build_library(tmp_path, compiler.source().replace(right, wrong))
    with pytest.raises(DeviceError, match=f"disagree with NumPy .*{step}"):
        opening.open_gpu()


@pytest.mark.parametrize("barrier", [1, 2], ids=["nms", "mask head"])
def test_the_emulator_notices_a_missing_barrier(driver, tmp_path, barrier):
    parts = compiler.source().split("__syncthreads();")
    parts[barrier : barrier + 2] = [parts[barrier] + parts[barrier + 1]]
    driver.library = fake_driver.build_library(tmp_path, "__syncthreads();".join(parts))
    heads, queries, probes = case()
    with pytest.raises((DeviceError, AssertionError), match=r"barrier|disagree|instances|masks"):
        both = loops(device.Gpu(driver, 0), heads)
        assert [loop_faults(*both, queries, probes) for _ in range(2)] == [[], []]


@pytest.mark.parametrize("seed", range(30))
def test_partition_equals_numpy(tight, seed):
    random = np.random.default_rng(seed)
    count, rows, columns = random.integers(1, [9, 40, 40]).tolist()
    x, y, width, height = random.integers([0, 0, 1, 1], [50, 50, 400, 70]).tolist()
    maps = random.standard_normal((count, rows, columns), np.float32)
    labels = tuple(random.permutation([OTHERS, *range(count)])[:count].tolist())
    scores = Scores(maps.round() if seed % 2 else maps, labels, Box(x, y, x + width, y + height))  # rounding makes ties
    left, top = random.integers([width, height]).tolist()
    part = Mask.of(random.random((height - top, width - left)) < random.random(), x + left, y + top)
    for within in (Mask.full(scores.window), part):
        found, expected = cuda_partition(tight, scores, within), partition(scores, within)
        assert list(found.items()) == list(expected.items())
        assert [mask.area for mask in found.values()] == [mask.area for mask in expected.values()]


@pytest.mark.parametrize(
    ("count", "window", "within"),
    [
        (300, Box(0, 0, 70, 40), Mask.full(Box(0, 0, 70, 40))),
        (3, Box(4, 4, 5, 5), Mask.full(Box(4, 4, 5, 5))),
        (3, Box(10, 10, 40, 40), Mask.full(Box(0, 15, 60, 60))),
        (3, Box(0, 0, 9, 9), EMPTY),
    ],
    ids=["300 labels", "one pixel", "a parent beyond the window", "no pixel"],
)
def test_partition_at_its_edges(tight, count, window, within):
    scores = Scores(np.random.default_rng(0).standard_normal((count, 9, 9), np.float32), tuple(range(count)), window)
    assert cuda_partition(tight, scores, within) == partition(scores, within)


@pytest.mark.parametrize(
    ("size", "image", "channels"),
    [
        ((100, 70), (100, 70), 256),
        ((520, 130), (333, 91), 33),
        ((260, 65), (1001, 250), 7),
        ((600, 200), (5, 3), 32),
        ((1, 1), (1, 1), 1),
        ((32, 500), (31, 500), 8),
        ((256, 64), (256, 64), 8),
    ],
)
def test_the_probe_loop_equals_numpy(tight, size, image, channels):
    heads, queries, probes = case(sum(size), size, image, channels, probes=20)
    right, bottom = image[0] - 1, image[1] - 1
    probes.points[:4] = [(0, 0), (right, 0), (0, bottom), (right, bottom)]
    for _ in range(2):  # in both orders of threads
        assert loop_faults(*loops(tight, heads), queries, probes) == []


def test_ties_go_to_the_finer_level_then_the_lower_query_and_cell(tight):
    heads, queries, probes = case(probes=100)
    heads.classes[:], heads.centreness[:] = heads.classes[0], 1
    queries = Queries(queries.vectors[[0, 0, 0]], np.full(3, 2, np.float32))
    loop, reference = loops(tight, heads)
    assert (loop.pick(queries, probes).cells < heads.starts[1]).all()
    assert_same_order(loop.discover(queries, probes), reference.discover(queries, probes))


@pytest.mark.parametrize(("reach", "kept"), [(0.1, MAX_INSTANCES), (1e4, 1)])
def test_candidates_and_instances_are_capped(tight, reach, kept):
    heads, _, _ = case(size=(544, 512), image=(544, 512), channels=1)
    heads.classes[:], heads.distances[:] = 1, reach
    heads.centreness[:] = np.random.default_rng(0).integers(4, size=len(heads.centreness))
    points = grid_points(Mask.full(Box(0, 0, 544, 512)), 8)
    assert len(points) > MAX_CANDIDATES
    # The second query's few picks rank last, so only the cap on candidates keeps them out.
    queries = Queries(np.ones((2, 1), np.float32), np.array([5, -2], np.float32))
    probes = Probes(points, (np.arange(len(points)) % 100 == 0).astype(int))
    loop, reference = loops(tight, heads)
    found = loop.discover(queries, probes)
    assert len(found.cells) == kept
    assert_same_order(found, reference.discover(queries, probes))


def test_nothing_asked_and_nothing_found(tight):
    heads, queries, probes = case()
    loop = CudaProbeLoop(tight, heads)
    nowhere = Probes(probes.points[:0], probes.queries[:0])
    assert len(loop.pick(queries, nowhere).cells) == len(loop.discover(queries, nowhere).cells) == 0
    assert len(loop.discover(Queries(queries.vectors, queries.biases - 200), probes).cells) == 0
    assert loop.masks(np.array([], int)) == []


def test_empty_and_full_masks_in_several_batches(tight):
    heads, _, _ = case(size=(40, 33), image=(65, 33))
    heads.controllers[:2] = 0
    heads.controllers[1, -1] = 1
    masks = CudaProbeLoop(tight, heads).masks(np.arange(MASK_BATCH + 2) % 2)
    assert masks == [EMPTY, Mask.full(Box(0, 0, 65, 33))] * (MASK_BATCH // 2 + 1)


def test_a_grid_becomes_masks_in_five_launches_and_one_wait(gpu, driver):
    scene = synthetic_scene((256, 128), instances=6, labels=2, channels=32)
    loop, reference = loops(gpu, scene.heads)
    expected = reference.masks(reference.discover(scene.queries, scene.grid()).cells)
    driver.calls.clear()
    with gpu.work() as work:
        drawn = loop.launch_masks(work, loop.launch_discover(work, loop.upload(work, scene.queries, scene.grid())))
        assert sum(driver.calls[name] for name in gpu.kernels) == 5
        assert (driver.calls["upload"], driver.calls["synchronize"]) == (1, 0)
        masks = [mask for mask in loop.fetch(work, drawn) if mask]
    assert len(masks) == 6 and masks == expected
    assert driver.calls["downloaded bytes"] == sum(mask.bits.nbytes for mask in masks) + 20 * MAX_INSTANCES


def test_four_threads_share_a_gpu_that_a_fifth_opened(driver):
    with ThreadPoolExecutor(1) as opener:
        gpu = opener.submit(opening.open_gpu).result()
    heads = case()[0]
    shared = loops(gpu, heads)
    with ThreadPoolExecutor(4) as threads:
        faults = threads.map(lambda seed: loop_faults(*shared, *case(seed, probes=10)[1:]), range(12))
    assert list(faults) == [[]] * 12
    assert len(driver.streams) <= 4


def test_what_would_read_out_of_bounds_is_refused(gpu):
    heads, queries, probes = case()
    loop = CudaProbeLoop(gpu, heads)
    for bad in (
        lambda: loop.pick(queries, Probes(np.array([[100, 0]]), np.array([0]))),
        lambda: loop.pick(queries, Probes(np.array([[0, -1]]), np.array([0]))),
        lambda: loop.discover(queries, Probes(np.array([[0, 0]]), np.array([3]))),
        lambda: loop.pick(Queries(queries.vectors[:, :5], queries.biases), probes),
        lambda: loop.masks(np.array([len(heads.classes)])),
        lambda: CudaProbeLoop(gpu, dataclasses.replace(heads, size=(200, 70))),
        lambda: CudaProbeLoop(gpu, dataclasses.replace(heads, classes=heads.classes.astype(np.float16))),
    ):
        with pytest.raises(InputError):
            bad()


def test_another_librarys_tensor_is_used_in_place(gpu, driver):
    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__array_interface__

    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    tensor = gpu.tensor(Foreign(array))
    assert tensor.pointer == array.ctypes.data and driver.calls["context.synchronize"] == 1
    assert np.array_equal(tensor, array)
    stated = Foreign(array)
    stated.__cuda_array_interface__["strides"] = array.strides  # as PyCUDA's own arrays do
    assert gpu.tensor(stated).pointer == array.ctypes.data
    with pytest.raises(DeviceError, match="contiguous"):
        gpu.tensor(Foreign(array.T))


def test_idle_buffers_give_way_before_the_gpu_is_full(gpu, driver):
    driver.capacity = 5 << 20
    gpu.tensor(np.zeros(2 << 20, np.uint8))
    held = gpu.tensor(np.ones(4 << 20, np.uint8))
    with pytest.raises(DeviceError, match=r"out of memory.*close some scenes"):
        gpu.tensor(np.zeros(2 << 20, np.uint8))
    assert np.asarray(held).all()
