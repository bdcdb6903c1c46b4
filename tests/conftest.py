import gc
import json
import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import typer
from hypothesis import settings

from certify.methods import METHODS
from cig_audit.cli import main
from tests.support.flags import last_of_each
from tests.support.postgres import database, postgres_server  # noqa: F401 (fixtures)
from tests.support.pretend_gpu import pretend_gpu
from tests.support.world import WORLDS_N, World

HAS_GPU = torch.cuda.is_available()

gc.set_threshold(100_000)  # at the default of 700, a quarter of each large import is spent looking for cycles

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CIG_AUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _commands_built_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
        yield


@pytest.fixture(autouse=True, scope="session")
def _clips_vocabulary_read_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_clip.factory, "SimpleTokenizer", cache(open_clip.SimpleTokenizer))
        yield


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    """Embeddings that another test left, from batches of other sizes, would differ in their last bits."""
    monkeypatch.setenv("CIG_AUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_asked(request, monkeypatch):
    if HAS_GPU and "with_gpu" not in request.fixturenames:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the processes that it starts


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _charts_only_where_looked_at(request, monkeypatch):
    """Drawing takes most of a toy run's time, so it is left to tests/reports."""
    if request.path.parent.name != "reports":
        monkeypatch.setattr("reports.figures.drawing.for_page", lambda chart, panel: b"")


@pytest.fixture(autouse=True)
def _hasty_forecasts(monkeypatch):
    """A copy is still timed, but only one."""
    monkeypatch.setattr("cig_audit.audit.forecast._ENOUGH_SECONDS", 0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def with_gpu():
    """A context in which there is a GPU. The stand-in is slow, so what needs none stays outside."""
    return nullcontext if HAS_GPU else pretend_gpu


@pytest.fixture
def gpu(with_gpu):
    with with_gpu():
        yield


@dataclass
class Ran:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Strings with spaces are split; paths and lists are not.

    Of a flag that takes one value, only the last is passed on, so a test can override a fixture's, unless `raw`.
    The toy world's --n is left out where nothing is sampled.
    """

    def run(*parts, raw=False):
        words = [w for p in parts for w in (p.split() if isinstance(p, str) else p if isinstance(p, list) else [p])]
        words = [str(word) for word in words]
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(words if raw else last_of_each(words))
        ran = Ran(stop.value.code, *capsys.readouterr())
        if not raw and WORLDS_N in words and "--n would have no effect" in ran.err:
            return run([word for word in words if word != WORLDS_N])
        return ran

    return run


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def audit(cli, world):
    """Audits the toy world, requires the exit code, and gives results.json."""

    def run(*flags, retriever="linear", out="run", code=0):
        ran = cli("run", world.flags(retriever, out), *flags)
        assert ran.code == code, ran.err + ran.out
        return world.results(out)

    return run


def _tripled(bound, evidence, claim):
    found = bound(evidence, claim)
    return replace(found, rho=3 * found.rho)


@pytest.fixture
def inflate(monkeypatch):
    """Gives a method the bug that attacks are there to catch."""

    def with_bug(name, faulty=_tripled):
        monkeypatch.setitem(METHODS, name, replace(METHODS[name], bound=partial(faulty, METHODS[name].bound)))

    return with_bug


@pytest.fixture
def samples():
    """Excerpts of the benchmarks' real annotations. Some are non-commercial, so they are not in the repository."""
    if not (folder := os.environ.get("CIG_AUDIT_SAMPLES")):
        pytest.skip("CIG_AUDIT_SAMPLES does not name a folder of the benchmarks' annotations")
    return Path(folder)
