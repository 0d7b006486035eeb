"""A batch on Ray Data. Actors read and write the files themselves, so only names and counts travel."""

import logging
import math
import os
import pickle
import site
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from virreq_sdk.batch.job import Job, Outcome, Source
from virreq_sdk.batch.sources import is_video
from virreq_sdk.errors import DeviceError, InputError, VirreqError, require
from virreq_sdk.files import PathLike, cache_folder
from virreq_sdk.hub import bundle_folder
from virreq_sdk.models.base import Effort
from virreq_sdk.recognizer import Recognizer

THREADS = 2  # an actor's cores, unless they are given: graphs scale less well than actors, but each actor costs memory
MAX_CHUNK = 16  # images in one task, within which decoding and writing overlap with inference


class Actor:
    """Holds one recognizer. A task that is run again finds the results that were written, and skips them."""

    def __init__(self, job: Job, folder: Path, load: Callable[[], Recognizer]) -> None:
        with suppress(OSError):  # only relative paths need the caller's folder
            os.chdir(folder)
        self.job = job
        self.recognizer = cache(load)

    def __call__(self, rows: dict[str, Any]) -> Iterator[dict[str, Any]]:
        sources = [source for chunk in rows["sources"] for source in pickle.loads(chunk)]
        try:
            self.recognizer()
            for outcome in self.job.run(sources, self.recognizer, workers=1):
                yield _row(replace(outcome, scene=None))
        except VirreqError as error:  # raised here, it would reach the user inside Ray's traceback
            yield _row(error)


def _row(answer: Outcome | VirreqError) -> dict[str, Any]:
    return {"answer": [pickle.dumps(answer).hex()]}


def run_on_ray(
    job: Job,
    sources: Sequence[Source],
    bundle: PathLike | None,
    device: str,
    threads: int | None,
    effort: Effort,
    workers: int | None,
    address: str | None,
) -> Iterator[Outcome]:
    require("ray", "pyarrow", extra="ray")
    address = address or os.environ.get("RAY_ADDRESS")
    if address in (None, "", "local"):  # Ray's word for a new cluster, which is then kept to this machine too
        address = None
        bundle = bundle_folder(bundle)  # built or downloaded once, with progress
    with _connected(address) as ray:
        workers, threads, gpus = _plan(ray.cluster_resources(), device, threads, workers)
        chunks = [{"sources": pickle.dumps(chunk)} for chunk in _chunks(sources, workers)]
        dataset = ray.data.from_items(chunks, override_num_blocks=len(chunks))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        dataset.context.target_max_block_size = 1  # each outcome is sent at once, and not with its whole video
        answers = dataset.map_batches(
            Actor,
            fn_constructor_args=(job, Path.cwd(), partial(Recognizer.load, bundle, device, threads, effort)),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(chunks))),
            num_cpus=threads,
            num_gpus=gpus,
        )
        try:
            for rows in answers.iter_batches(batch_size=None, prefetch_batches=0):
                for answer in (pickle.loads(bytes.fromhex(text)) for text in rows["answer"]):
                    if isinstance(answer, VirreqError):
                        raise answer
                    yield answer
        except VirreqError:
            raise
        except Exception as error:  # those of Ray and of Ray Data share no base class
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            raise VirreqError(f"the run on Ray stopped ({cause:.300}): run it again to resume") from error


def _plan(resources: dict[str, float], device: str, threads: int | None, workers: int | None) -> tuple[int, int, int]:
    """The number of actors, and the cores and GPUs of each. Ray would wait for ever for more than there is."""
    cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)) * (device != "cpu")
    if device.startswith(("cuda", "tensorrt")) and not gpus:
        raise DeviceError(f"the Ray cluster has no GPU for {device!r}: add one, or choose --device cpu")
    threads = threads or max(1, min(THREADS, cpus // (workers or 1)))
    room = min(cpus // threads, gpus or cpus)
    if room < (workers or 1):
        raise InputError(f"the Ray cluster has room for {room} actors of {threads} cores: lower --workers or --threads")
    return workers or room, threads, int(gpus > 0)


def _chunks(sources: Sequence[Source], workers: int) -> list[list[Source]]:
    """Several tasks for each actor, so that they end together. The actors take a video's frames in turn."""
    images = [source for source in sources if not is_video(source.path)]
    shares = [[replace(s, share=(turn, workers))] for s in sources if is_video(s.path) for turn in range(workers)]
    size = min(MAX_CHUNK, math.ceil(len(images) / (4 * workers))) or 1
    return shares + [images[start : start + size] for start in range(0, len(images), size)]


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """The cluster that the program has joined, the one at the address, or one of its own that ends with the run."""
    with tempfile.TemporaryDirectory(prefix="virreq-ray-") as home:
        with _environment({} if address else _kept_local(Path(home))):
            import ray.data

            if not (joined := ray.is_initialized()):
                local: dict[str, Any] = {} if address else {"include_dashboard": False}
                try:
                    ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
                except (ConnectionError, ValueError) as error:
                    raise InputError(f"cannot join the Ray cluster at {address or 'this machine'}: {error}") from None
                logging.getLogger("ray.data").setLevel(logging.ERROR)
        try:
            yield ray
        finally:
            if not joined:
                ray.shutdown()


def _kept_local(home: Path) -> dict[str, str]:
    """The environment in which a new cluster listens on loopback only, and calls nobody.

    Even with its usage statistics off, Ray asks the clouds' metadata services where it runs, unless it finds a
    cluster's configuration in the home folder. So it gets a home of its own, with an empty one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, despite its name
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_BACKEND_LOG_LEVEL": "fatal",  # its core would print advice for Ray's own programmers
        "HOME": str(home),
        "USERPROFILE": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "VIRREQ_CACHE": str(cache_folder()),
    }


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
