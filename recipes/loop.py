"""The optimisation loop that the recipes share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cig_core.students.examples import Muon


def fit(model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float, muon_rate: float = 0) -> None:
    """AdamW at `rate`. With `muon_rate`, Muon takes the convolutions instead, which needs fewer steps."""
    convolutions = [p for p in model.parameters() if p.ndim == 4 and muon_rate]
    matrices = [p for p in model.parameters() if p.ndim > 1 and not (p.ndim == 4 and muon_rate)]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.03}, {"params": others, "weight_decay": 0.0}]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.98), fused=True)]
    if convolutions:
        optimizers.append(Muon(convolutions, muon_rate, torch.float32))
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(each, each.defaults["lr"], steps, pct_start=0.05, cycle_momentum=False)
        for each in optimizers
    ]
    model.train()
    for step in range(steps):
        value = loss()
        model.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        log(step, value.item())
    model.eval()


def log(step: int, loss: float) -> None:
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.4f}", flush=True)
