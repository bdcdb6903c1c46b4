"""Our PGD against foolbox's, on the plain demo retriever, with the same budget and number of gradients."""

import foolbox
import pytest
import torch

from cig_audit.audit.auditor import Auditor

STEPS = 20


class TargetAgainstKthRival(torch.nn.Module):
    """A two-class model whose class 0 is "the target is in the top K"."""

    def __init__(self, session, jobs, k):
        super().__init__()
        self.model, self.k = session.subject.model, k
        self.gallery = torch.from_numpy(session.context.vectors)
        self.w = torch.stack([self.model.bind(job.request).w for job in jobs])
        self.targets = torch.tensor([job.query.targets for job in jobs])
        self.no_rival = torch.tensor([[*job.query.targets, *job.query.excluded] for job in jobs])

    def forward(self, images):
        scores = (torch.nn.functional.normalize(self.model.embed_gallery(images)) + self.w) @ self.gallery.T
        rival = scores.scatter(1, self.no_rival, -9).topk(self.k).values[:, -1:]
        return torch.cat([scores.gather(1, self.targets), rival], dim=1)


@pytest.mark.parametrize(("k", "l2", "linf"), [(1, 0.5, 4), (5, 1.5, 12)])
def test_ours_breaks_at_least_as_many(benchmark, note, demo_session, k, l2, linf):
    session = demo_session(
        subset=200, attack_queries=200, attack_steps=STEPS, k=[k], attack_radius=[l2], attack_linf=[linf], n=10
    )
    jobs = [session.job(position) for position in session.inputs.order]
    auditor = Auditor(session.subject, session.context)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cig_audit.audit.attacker.Attacker.smoothed", lambda *_: None)  # only the plain one is compared
        results = benchmark.pedantic(lambda: [auditor.audit(job).result for job in jobs], rounds=1)
    model = foolbox.PyTorchModel(TargetAgainstKthRival(session, jobs, k).eval(), bounds=(0, 1), device="cpu")
    images, labels = torch.stack([job.request.reference for job in jobs]), torch.zeros(len(jobs), dtype=torch.long)
    for norm, kind, budget in (("l2", foolbox.attacks.L2PGD, l2), ("linf", foolbox.attacks.LinfPGD, linf / 255)):
        ours = sum(a.breaking_radius is not None for result in results for a in result.attacks if a.norm == norm)
        theirs = {}
        for name, options in {
            "default": {},
            "step 1/8": {"rel_stepsize": 1 / 8, "random_start": False},
            "step 1/4": {"rel_stepsize": 1 / 4, "random_start": False},
            "step 1/2": {"rel_stepsize": 1 / 2, "random_start": False},
        }.items():
            torch.manual_seed(0)
            theirs[name] = int(kind(steps=STEPS, **options)(model, images, labels, epsilons=budget)[2].sum())
        note(f"K = {k}, {norm} {budget:.3g}: lost after ours {ours}, after foolbox's {theirs}, of {len(jobs)}")
        assert ours >= max(theirs.values())
