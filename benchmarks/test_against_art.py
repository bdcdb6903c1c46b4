"""`vote` at K = 1 against the Adversarial Robustness Toolbox's randomized smoothing, on the same models."""

import numpy as np
import open_clip
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from scipy.stats import norm
from torch.nn.functional import normalize

from benchmarks.measuring import cost
from benchmarks.sampling import B32, load, sampler
from cig_audit import certify_samples
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.base import TextReader

SIGMA = 0.25


class GalleryAsClasses(torch.nn.Module):
    def __init__(self, encode, gallery, w=0, excluded=()):
        super().__init__()
        self.encode, self.gallery, self.w, self.excluded = encode, gallery, w, list(excluded)

    def forward(self, images):
        scores = (normalize(self.encode(images)) + self.w) @ self.gallery.T
        scores[:, self.excluded] = -9
        return scores


def toolbox(classifier, x, n, batch):
    np.random.seed(0)  # noqa: NPY002  (the toolbox draws from the global generator)
    smoothed = PyTorchRandomizedSmoothing(
        classifier,
        torch.nn.CrossEntropyLoss(),
        tuple(x.shape),
        len(classifier.gallery),
        sample_size=32,
        scale=SIGMA,
        alpha=0.001,
    )
    (label,), (radius,) = smoothed.certify(x[None].numpy(), n=n, batch_size=batch)
    return label, radius


def test_vote_agrees_within_sampling_error(benchmark, note, demo_session):
    n, session = 4000, demo_session(k=[1], n=4000, subset=20, attack="none")
    model, auditor = session.models.plain, Auditor(session.models, session.context)
    jobs = [session.job(position) for position in session.inputs.order]
    results = benchmark.pedantic(lambda: [auditor.audit(job).result for job in jobs], rounds=1)
    pairs = []
    for job, result in zip(jobs, results, strict=True):
        gallery, w = (
            torch.from_numpy(session.context.catalogue.vectors),
            TextReader(session.models).plain(job.query.texts).w,
        )
        label, radius = toolbox(
            GalleryAsClasses(model.embed_gallery, gallery, w, job.query.excluded),
            session.models.plain_input(job.upload),
            n,
            128,
        )
        ours = next(row.radius for row in result.certificates if (row.method, row.n) == ("vote", n))
        pairs.append((ours, radius if label == job.query.targets[0] else 0))
    p = norm.cdf(np.array(pairs) / SIGMA)
    errors = np.abs(p[:, 0] - p[:, 1]) / np.sqrt((p * (1 - p)).sum(1) / n)
    means = np.mean(pairs, 0)
    note(
        f"mean radius {means[0]:.4f} against the toolbox's {means[1]:.4f}; at most {errors.max():.1f} "
        "standard errors apart"
    )
    assert errors.max() < 4


def test_time_and_memory_on_vit_b_32(benchmark, note):
    n, gallery = 400, normalize(torch.randn(1000, 512))
    draw, stock = sampler(load(**B32, composer="image"), n), open_clip.create_model(B32["model"]).eval()
    ours = benchmark.pedantic(cost, [lambda: certify_samples(draw(), gallery, 0, sigma=SIGMA, method="vote")], rounds=1)
    theirs = cost(lambda: toolbox(GalleryAsClasses(stock.encode_image, gallery), torch.rand(3, 224, 224), n, 16))
    note(
        f"n = {n}: {ours[0]:.1f} s and {ours[1]:.0f} MB against the toolbox's {theirs[0]:.1f} s and "
        f"{theirs[1]:.0f} MB, "
        f"which is {theirs[0] / ours[0]:.2f} times the time and {theirs[1] / ours[1]:.1f} times the memory"
    )
