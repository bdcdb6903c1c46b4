"""How well a finished student matches its teacher, on pictures that it did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cig_core.models.student_networks import StudentNetwork
from cig_core.training.student import Noise
from cig_core.training.student_examples import Example

COPIES = 4


@dataclass(frozen=True)
class TeacherMatch:
    cosine: float  # to the teacher's feature, on average
    agreement: float  # the share of answers whose nearest gallery item is the teacher's


@torch.no_grad()
def measure(
    network: StudentNetwork, examples: Sequence[Example], gallery: Tensor, noise: Noise
) -> tuple[TeacherMatch, TeacherMatch]:
    """The student's match under the full noise, and that of an answer that ignores the picture."""
    features = torch.stack([example.feature for example in examples]).to(gallery.device)
    clean = F.avg_pool2d(torch.stack([example.pixels for example in examples]).to(gallery.device) / 255, 2)
    answers = torch.cat([network(noise(clean, 1.0, draw)) for draw in range(COPIES)])
    constant = network.centre.expand_as(features)
    return _match(answers, features.repeat(COPIES, 1), gallery), _match(constant, features, gallery)


def _match(answers: Tensor, features: Tensor, gallery: Tensor) -> TeacherMatch:
    same = (answers @ gallery.T).argmax(dim=1) == (features @ gallery.T).argmax(dim=1)
    return TeacherMatch(F.cosine_similarity(answers, features).mean().item(), same.float().mean().item())
