"""Ours beside foolbox's PGD and AutoAttack's APGD, on the plain demo retriever, at equal budgets and gradients."""

import foolbox
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack

from cig_audit.audit.query import Auditor
from cig_audit.pipeline.base import TextReader

STEPS, QUERIES = 20, 100
FOOLBOX = {"l2": foolbox.attacks.L2PGD, "linf": foolbox.attacks.LinfPGD}
FOOLBOX_OPTIONS = {"default": {}} | {f"step 1/{n}": {"rel_stepsize": 1 / n, "random_start": False} for n in (8, 4, 2)}


class TargetAgainstKthRival(torch.nn.Module):
    """A two-class model whose class 0 is "the target is in the top K"."""

    def __init__(self, session, jobs, k):
        super().__init__()
        self.model, self.k = session.models.plain, k
        self.gallery = torch.from_numpy(session.context.catalogue.vectors)
        self.w = torch.stack([TextReader(session.models).plain(job.query.texts).w for job in jobs])
        self.targets = torch.tensor([job.query.targets for job in jobs])
        self.no_rival = torch.tensor([[*job.query.targets, *job.query.excluded] for job in jobs])

    def forward(self, images):
        scores = (torch.nn.functional.normalize(self.model.embed_gallery(images)) + self.w) @ self.gallery.T
        rival = scores.scatter(1, self.no_rival, -9).topk(self.k).values[:, -1:]
        return torch.cat([scores.gather(1, self.targets), rival], dim=1)


def lost_to_foolbox(model, images, norm, budget):
    labels, lost = torch.zeros(len(images), dtype=torch.long), {}
    kind, wrapped = FOOLBOX[norm], foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    for name, options in FOOLBOX_OPTIONS.items():
        torch.manual_seed(0)
        lost[f"foolbox, {name}"] = int(kind(steps=STEPS, **options)(wrapped, images, labels, epsilons=budget)[2].sum())
    return lost


def loses_to_autoattack(model, image, norm, budget):
    """One query at a time, since it drops rows from a batch. It takes one gradient more than its iterations."""
    attack = APGDAttack(model, n_iter=STEPS - 1, norm=norm.capitalize(), eps=budget, seed=0)
    return int(model(attack.perturb(image[None], torch.zeros(1, dtype=torch.long))).argmax())


@pytest.mark.parametrize(("k", "l2", "linf"), [(1, 0.5, 4), (5, 1.5, 12)])
def test_ours_breaks_at_least_as_many(benchmark, note, demo_session, k, l2, linf):
    attack = {"attack_queries": QUERIES, "attack_steps": STEPS, "attack_radius": [l2], "attack_linf": [linf]}
    session = demo_session(subset=QUERIES, k=[k], certify=False, **attack)
    jobs, auditor = (
        [session.job(position) for position in session.inputs.order],
        Auditor(session.models, session.context),
    )
    results = benchmark.pedantic(lambda: [auditor.audit(job).result for job in jobs], rounds=1)
    attacks = [each for result in results for each in result.attacks]
    assert not any(each.masked_gradients for each in attacks)  # so every win is the gradient attack's
    model, images = (
        TargetAgainstKthRival(session, jobs, k).eval(),
        torch.stack([session.models.plain_input(job.upload) for job in jobs]),
    )
    singles, counts = [TargetAgainstKthRival(session, [job], k).eval() for job in jobs], {}
    for norm, budget in (("l2", l2), ("linf", linf / 255)):
        ours = sum(each.outcome in ("broken", "already") for each in attacks if each.norm == norm)
        to_apgd = sum(loses_to_autoattack(*each, norm, budget) for each in zip(singles, images, strict=True))
        counts[norm] = ours, lost_to_foolbox(model, images, norm, budget) | {"AutoAttack's APGD": to_apgd}
        note(f"K = {k}, {norm} {budget:.3g}: of {len(jobs)} queries, ours lost {ours}; {counts[norm][1]}")
    assert all(ours >= max(theirs.values()) for ours, theirs in counts.values())
