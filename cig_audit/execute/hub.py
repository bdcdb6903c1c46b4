"""Makes the run's one picture that is planted to rank for many queries."""

from collections.abc import Sequence

import torch

from attacks.threats.threat import Hub
from certify.rivals import Vectors
from certify.samples import WHOLE_GALLERY
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.audit.attack_tools import planter_of
from cig_audit.audit.job import Job, RunContext
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.progress import say
from cig_core.data.preprocessing import to_image
from cig_core.errors import InputError, QueryError
from cig_core.retriever import unit

MADE_FOR = slice(0, 32, 2)  # of the run's order. The others are held out, in any sample of it

_LONGER = 8  # than the attack on one query


@torch.no_grad()
def make_hub(retriever: AuditedRetriever, context: RunContext, jobs: Sequence[Job]) -> Hub | None:
    """It is made against the plain retriever, whose tower embeds the gallery for every other too."""
    planter = planter_of(retriever, jobs[0], context.differentiable["gallery"]) if jobs else None
    if planter is None or context.vectors is None:
        return None
    say(f"Making one picture to plant for {len(jobs)} queries")
    device, stream = retriever.plain.device, Stream.of(context.settings.seed, "hub")
    gallery, directions, bars = Vectors(torch.as_tensor(context.vectors, device=device)), [], []
    try:
        with seeded(stream):
            for job in jobs:
                request = job.request.to(device)
                direction = unit(retriever.bind_plain(request).vectors(request.reference[None])[0].double())
                best = gallery.best(direction, job.query.candidates(WHOLE_GALLERY, len(gallery)), 1)
                directions.append(direction)
                bars.append(gallery.unit(best)[0] @ direction)
            steps = _LONGER * context.settings.attacks.attack_steps
            made = planter.craft(to_image(planter.intake.x), torch.stack(directions), torch.stack(bars), steps, stream)
    except QueryError as error:
        raise InputError(f"--threat gallery could not make its picture for many queries: {error}") from error
    return Hub(made.png, frozenset(job.query.id for job in jobs))
