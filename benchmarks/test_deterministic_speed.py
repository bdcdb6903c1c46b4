"""What a deterministic certificate costs, beside one search. The network has the default layout and random weights,
and the gallery is synthetic. Times are CPU times."""

import time
from statistics import median

import pytest
import torch

from benchmarks.measuring import cost
from certify.deterministic import Prover
from certify.rivals import Vectors
from cig_core.students.mlp_training import DIRECTIONS, MLP_SIZE, layout_for
from tests.support.students import as_student, random_mlp

DIMENSION, PLACES = 512, 10


def cpu_milliseconds(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


@pytest.mark.parametrize(("items", "queries"), [(1170, 21), (100_000, 3), (1_000_000, 3)])
def test_a_certificate_beside_a_search(benchmark, note, items, queries):
    generator = torch.Generator().manual_seed(0)
    student = as_student(random_mlp(layout_for(MLP_SIZE, DIRECTIONS), MLP_SIZE, DIMENSION))
    vectors = Vectors(torch.randn(items, DIMENSION, generator=generator))
    pictures = torch.rand(queries, 3, MLP_SIZE, MLP_SIZE, generator=generator)
    texts = 0.3 * torch.randn(queries, DIMENSION, generator=generator)
    times, steps = [], []

    def one_query(prover, x, w):
        rows = prover.scores(x[None], w)[0].topk(PLACES).indices.tolist()

        def certify():
            proofs = prover.at(x, w)
            steps.append(proofs.steps(rows[0], PLACES))
            proofs.radius(rows[0], PLACES)

        works = (lambda: prover.scores(x[None], w), certify, lambda: prover.at(x, w).steps_on_ladder(rows, PLACES))
        times.append([cpu_milliseconds(work) for work in works])

    def all_queries():
        prover = Prover(student, vectors)
        for x, w in zip(pictures, texts, strict=True):
            one_query(prover, x, w)

    _, megabytes = benchmark.pedantic(cost, [all_queries], rounds=1)
    search, certificate, request = map(median, zip(*times, strict=True))
    note(
        f"{items:,} items: a search takes {search:,.1f} ms; steps and radius {certificate:,.1f} ms (a median of "
        f"{median(steps):.1f} steps); a request's {PLACES} proofs {request:,.1f} ms; {megabytes:,.0f} MB more"
    )
    assert min(steps) > 0 and megabytes < 1024
