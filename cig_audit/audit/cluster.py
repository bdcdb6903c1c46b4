"""Spreads queries over Ray actors. No disk is shared: code, weights and pixels all travel through Ray."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from cig_audit.audit.attack_plan import load_surrogate, surrogate_settings
from cig_audit.audit.job import Done, Job
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.models import Models
from cig_audit.settings.files import ABSOLUTE_PATH, WEIGHTS, each_of, files_of, files_under, import_root
from cig_audit.settings.run import RetrieverSettings, locations
from cig_core.errors import InputError, RunError, refusing
from cig_core.factories import PLUGIN_PREFIX

_RESTARTS = 3
_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
_PACKAGES = ("cig_audit", "cig_core", "certify", "attacks", "reports")
_OTHER_WEIGHTS = (
    "a Ray worker loaded other weights than the driver did. Send every file that the retriever reads with --ray-file; "
    "weights that it computes as it loads must come out the same on every machine"
)
# Pseudo-targets go with each job, and a service has no files.
_MODEL_KEYS = [key for key in locations(RetrieverSettings) if key not in ("pseudo_targets", "service")]


class Worker:
    def __init__(self, shared: list[Any], weights: str, threads: int, drivers_threads: int) -> None:
        import ray

        context, files, guards_files, surrogates_files = ray.get(shared)
        self.folder = TemporaryDirectory(prefix="cig-audit-")
        root, spec = Path(self.folder.name), context.spec
        moved = {
            "retriever": files.unpack(spec.retriever, root),
            "guard": spec.guard and guards_files.unpack(spec.guard, root),
        }
        torch.set_num_threads(drivers_threads)  # weights that a factory computes are rounded by the thread count
        self.failure: InputError | None = None  # raising it here would make Ray try again, and bury the cause
        try:
            models = Models.load(spec.model_copy(update=moved), context.settings.machine.batch_size)
            if other := surrogate_settings(context.settings):
                models = replace(models, surrogate=load_surrogate(surrogates_files.unpack(other, root)))
            self.auditor = Auditor(models, context)
            if models.weights_digest() != weights:
                self.failure = InputError(_OTHER_WEIGHTS)
        except InputError as error:
            hint = "If it lacks a file, see --ray-file"
            self.failure = InputError(f"a Ray worker could not load the retriever: {error}. {hint}")
        torch.set_num_threads(threads)

    def audit(self, job: Job) -> Done | None:
        if self.failure:
            raise self.failure
        return self.auditor.audit(job)


def spread(run: PreparedRun, jobs: Iterable[Job]) -> Iterator[Done | None]:
    """Results as they finish. An actor that dies is started again, and repeats its query."""
    with refusing("--ray needs the ray package"):
        import ray
    _connect(ray, run.settings.machine.ray or "local")
    try:
        settings, spec = run.settings.changed(device=run.device), run.context.spec.on(run.device)
        # Held here to the end, since an actor that starts again needs them again.
        files, other = pack(spec.retriever, settings.machine.ray_file), surrogate_settings(settings)
        context = replace(run.context, settings=settings, spec=spec)
        needed = (context, files, spec.guard and pack(spec.guard), other and pack(other))
        for name in [name for name in sys.modules if name.startswith(PLUGIN_PREFIX)]:
            ray.cloudpickle.register_pickle_by_value(sys.modules[name])  # a user's bound or attack travels as code
        shared = [ray.put(each) for each in needed]
        yield from _gather(ray, _actors(ray, run, shared), iter(jobs))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError | RunError):  # as it would be in one process
            raise cause from None
        raise RunError(f"a Ray worker failed; the same command resumes the run. {str(error)[-1500:]}") from error
    finally:
        ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with refusing(f"could not reach Ray at {address}"):
        if address == "local":
            with kept_on_this_machine():
                ray.init("local", include_dashboard=False, **options)
        else:
            ray.init(address, runtime_env={"py_modules": [sys.modules[name] for name in _PACKAGES]}, **options)


@contextmanager
def kept_on_this_machine() -> Iterator[None]:
    """The environment in which to start a Ray head that contacts nobody, and listens only on loopback.

    Even with usage statistics off, a head asks the cloud providers' metadata services where it runs, unless its home
    folder has a cluster configuration. So it gets a home that has an empty one, and links to all of the real home.

    Ray replaces 127.0.0.1 by the network card's address, unless its switch for clusters is off. This process read that
    switch when it imported Ray; the head's processes read it from the environment.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    home = _head_home(Path(os.path.expanduser("~")))  # Path.home() raises for a user who has none
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True),
        patch.dict(os.environ, HOME=home.name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        yield


@cache  # it must live as long as the cluster does
def _head_home(real: Path) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="cig-audit-ray-")
    Path(folder.name, _CLUSTER_CONFIG).write_text("{}")
    with suppress(OSError):  # there may be no home to link to
        (real / ".cache").mkdir(exist_ok=True)  # so that downloaded models land in their usual place
    for entry in real.glob("*"):
        if entry.name not in (_CLUSTER_CONFIG, ".ray"):  # the cluster makes a token of its own in .ray
            Path(folder.name, entry.name).symlink_to(entry)
    return folder


def _actors(ray: Any, run: PreparedRun, shared: list[Any]) -> list[Any]:
    settings, resources = run.context.settings, ray.cluster_resources()
    device, cpus = run.device, int(resources.get("CPU", 0))
    available = int(resources.get("GPU", 0)) if device == "cuda" else cpus
    if device == "cpu" and settings.retriever.device == "auto" and resources.get("GPU"):
        raise InputError("the cluster has GPUs, but this machine has none; say --device cuda or --device cpu")
    count = min(settings.machine.ray_workers or available, run.context.planned)
    if not 0 < count <= available:
        raise InputError(f"the cluster has room for {available} workers on {device}")
    smallest_node = min(int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Resources"].get("CPU"))
    threads = max(1, min(cpus // count, smallest_node))
    actor = ray.remote(
        num_cpus=1,
        num_gpus=int(device == "cuda"),
        max_restarts=_RESTARTS,
        max_task_retries=_RESTARTS,
        scheduling_strategy="SPREAD",
    )(Worker)
    weights = run.models.weights_digest()
    return [actor.remote(shared, weights, threads, torch.get_num_threads()) for _ in range(count)]


def _gather(ray: Any, actors: list[Any], jobs: Iterator[Job]) -> Iterator[Done | None]:
    running = {actor.audit.remote(job): actor for actor, job in zip(actors, islice(jobs, len(actors)), strict=False)}
    while running:
        (ready,), _ = ray.wait(list(running))
        actor = running.pop(ready)
        yield ray.get(ready)
        if (job := next(jobs, None)) is not None:
            running[actor.audit.remote(job)] = actor


@dataclass(frozen=True)
class ShippedFiles:
    files: dict[str, bytes]  # by absolute path on the driver
    import_roots: list[str]
    working_folder: str

    def unpack(self, settings: RetrieverSettings, root: Path) -> RetrieverSettings:
        """The files keep their places relative to one another, and to the working folder."""

        def moved(path: str) -> str:
            return str(root / path.lstrip("/"))

        def rewritten(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(rewritten, value))
            return value and type(value)(ABSOLUTE_PATH.sub(lambda found: moved(found[0]), str(value)))

        for path, data in self.files.items():
            Path(moved(path)).parent.mkdir(parents=True, exist_ok=True)
            Path(moved(path)).write_bytes(data)
        os.makedirs(moved(self.working_folder), exist_ok=True)
        os.chdir(moved(self.working_folder))
        sys.path += map(moved, self.import_roots)
        return settings.model_copy(update={key: rewritten(getattr(settings, key)) for key in _MODEL_KEYS})


def pack(settings: RetrieverSettings, further: Iterable[Path] = ()) -> ShippedFiles:
    """No other file leaves this machine. The workers must have the installed packages themselves."""
    files = {file for path in further for file in files_under(path)}
    roots = []
    for location in (str(each) for key in _MODEL_KEYS for each in each_of(getattr(settings, key))):
        if root := import_root(location):
            roots.append(str(root))
        files |= files_of(location, WEIGHTS, _imported_from(root) if root else ())
    return ShippedFiles({str(file): file.read_bytes() for file in files if file.is_file()}, roots, os.getcwd())


def _imported_from(root: Path) -> Iterator[Path]:
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str) and Path(file).is_relative_to(root) and "site-packages" not in Path(file).parts:
            yield Path(file)
