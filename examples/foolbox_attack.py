"""Foolbox's PGD as a further attack of an audit. It needs `pip install foolbox`.

cig-audit run audit.toml --attack-with examples/foolbox_attack.py:foolbox_pgd
"""

from collections.abc import Callable

import foolbox
import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]


class TwoClasses(torch.nn.Module):
    """Foolbox attacks classifiers. This one says class 0 while the loss is positive, so until the attack has won."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, images: Tensor) -> Tensor:
        values = self.loss(images)
        return torch.stack([values, torch.zeros_like(values)], dim=1)


def foolbox_pgd(loss: Loss, x: Tensor, *, budget: float, norm: str) -> Tensor:
    model = foolbox.PyTorchModel(TwoClasses(loss).eval(), bounds=(0, 1), device=x.device)
    attack = foolbox.attacks.L2PGD if norm == "l2" else foolbox.attacks.LinfPGD
    labels = torch.zeros(1, dtype=torch.long, device=x.device)
    _, inside_the_budget, _ = attack(steps=20, rel_stepsize=0.2)(model, x, labels, epsilons=budget)
    return inside_the_budget
