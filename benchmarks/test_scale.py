"""Large galleries, many queries, large n, and stopping early."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch.nn.functional import normalize

from benchmarks.measuring import cost
from cig_audit import certify_samples
from cig_audit.audit import runner
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.settings.plans import demo_plan
from cig_core.data.gallery import Gallery
from tests.support.reference import quantile_levels

ITEMS, DIMENSION, N, K = 123_403, 512, 10_000, 5


@pytest.mark.parametrize("kind", ["clustered", "even"])
def test_quantile_on_a_gallery_of_circos_size(benchmark, note, kind):
    torch.manual_seed(0)
    gallery, noise = torch.randn(ITEMS, DIMENSION), torch.randn(N, DIMENSION)
    if kind == "clustered":  # a shared direction and a falling spectrum, as real embeddings have
        spectrum = 6 / torch.arange(1, DIMENSION + 1).sqrt()
        gallery, noise = gallery * spectrum + 1, noise * spectrum
    gallery = normalize(gallery)
    samples, found = normalize(gallery[0] + 0.02 * noise), []
    product, _ = cost(lambda: [(part @ samples.T).shape for part in gallery.split(1024)])
    ours, memory = benchmark.pedantic(
        cost, [lambda: found.append(certify_samples(samples, gallery, 0, sigma=1, k=K))], rounds=1
    )
    note(f"{ours:.1f} s is {ours / product:.2f} times one float32 product ({product:.1f} s), with {memory:.0f} MB more")

    # Unpruned: every rival's scores are sorted. Fewer than K may fail just below the radius, and K must just above.
    (ranks, z), h, v = quantile_levels(N, 0.001 / K), normalize(samples.double()), normalize(gallery.double())
    weights, failing = ndtr(z[:, None] - found[0].radius - np.array([-1e-8, 1e-8])), 0
    for part in v[1:].split(512):
        scores = np.sort((normalize(v[0] - part) @ h.T).numpy())[:, ranks - 1]
        failing = failing + (np.diff(scores, prepend=-1.0) @ weights <= 1).sum(0)
    assert failing[0] < K <= failing[1]


def test_ten_times_the_work(benchmark, note, demo_session, tmp_path):
    def queries(count):
        flags = {"composer": "sum", "subset": count, "n": 500, "attack": "none", "out": tmp_path / str(count)}
        return lambda: runner.audit(demo_plan(flags).runs[0], report=False)

    def one_query(n, items=0):
        session = demo_session(n=n, attack="none")
        context = session.context
        if items:
            more = np.random.default_rng(0).standard_normal((items - len(context.ids), 64), dtype=np.float32)
            vectors = np.concatenate([context.catalogue.vectors, more])
            catalogue = Catalogue(Gallery([*map(str, range(items))], ()), vectors, vectors, images=None)
            context = replace(context, catalogue=catalogue)
        return lambda: Auditor(session.models, context).audit(session.job(0))

    def compare():
        queries(2)()
        for what, make, small in (
            ("queries", queries, 10),
            ("n", one_query, 10_000),
            ("items", lambda items: one_query(1000, items), 100_000),
        ):
            (time_1, memory_1), (time_10, memory_10) = cost(make(small)), cost(make(10 * small))
            note(
                f"{what} {small:,} → {10 * small:,}: {time_1:.1f} → {time_10:.1f} s, {memory_1:.0f} → "
                f"{memory_10:.0f} MB"
            )

    benchmark.pedantic(compare, rounds=1)


def test_stopping_early(benchmark, note, demo_session):
    def audit(**flags):
        session = demo_session(k=[5], attack="none", **flags)
        auditor = Auditor(session.models, session.context)
        results = [auditor.audit(session.job(position)).result for position in session.inputs.order]
        last = {row.query: row.radius for result in results for row in result.certificates if row.method == "quantile"}
        return sum(result.query.samples for result in results), {
            name for name, radius in last.items() if radius >= 0.125
        }

    drawn, early = benchmark.pedantic(audit, kwargs={"stop_at_radius": 0.125}, rounds=1)
    budget, whole = audit()
    note(f"{budget / drawn:.1f} times fewer samples, keeping {len(early & whole)} of {len(whole)} certificates")
