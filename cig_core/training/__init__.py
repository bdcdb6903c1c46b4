"""A resumable training loop on accelerate."""

import csv
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from cig_core.digests import digest
from cig_core.errors import InputError

CHECKPOINT = "checkpoint.pt"
LOG = "log.csv"


@dataclass(frozen=True)
class TrainingPlan:
    out: Path
    steps: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    save_every: int = 500
    inputs: str = ""  # a digest of the data and the starting weights; a checkpoint of other inputs is refused
    report: Callable[[int, float], None] = lambda step, loss: None
    report_row: Callable[[dict[str, float]], None] = lambda row: None  # of the log


class _Loss(nn.Module):
    """Puts the loss inside forward(), where distributed training expects all use of the parameters."""

    def __init__(self, parameters: list[nn.Parameter], loss: Callable[[np.random.Generator], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss = nn.ParameterList(parameters), loss

    def forward(self, rng: np.random.Generator) -> Tensor:
        return self.loss(rng)


def optimise(
    parameters: list[nn.Parameter],
    loss: Callable[[np.random.Generator], Tensor],
    plan: TrainingPlan,
    measure: Callable[[], dict[str, float]] = dict,
    share_of_rate: Callable[[int], float] = lambda step: 1.0,
) -> bool:
    """Trains `parameters` in place. Returns whether this is the process that should save the result.

    Each checkpoint adds a row to the log: the mean loss since the last one, and what `measure` gives.

    A step's randomness depends only on the seed, the step and the process, so a resumed run equals an unbroken one.
    """
    accelerator = Accelerator(cpu=parameters[0].device.type == "cpu")
    module = _Loss(parameters, loss).requires_grad_(True)
    optimizer = torch.optim.AdamW(parameters, lr=plan.learning_rate)
    identity = digest(plan.inputs, plan.batch_size, plan.learning_rate, plan.seed, accelerator.num_processes)
    path, done = plan.out / CHECKPOINT, 0
    if path.exists():
        saved = torch.load(path, "cpu", weights_only=True)
        if saved["identity"] != identity:
            raise InputError(f"{path} comes from other data, weights or settings; choose another --out")
        if saved["step"] > plan.steps:
            raise InputError(f"{path} is already at step {saved['step']}, past --steps {plan.steps}")
        module.load_state_dict(saved["parameters"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    prepared, optimizer = accelerator.prepare(module, optimizer)
    losses = []
    for step in range(done + 1, plan.steps + 1):
        rng = np.random.default_rng([plan.seed, step, accelerator.process_index])
        torch.manual_seed(int(rng.integers(2**32)))
        value = prepared(rng)
        if not value.isfinite():
            raise InputError(f"the loss is {value.item()} at step {step}; try a lower --learning-rate")
        accelerator.backward(value)
        accelerator.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = plan.learning_rate * share_of_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.is_main_process:
            losses.append(value.item())
            plan.report(step, losses[-1])
            if step % plan.save_every == 0 or step == plan.steps:
                state = {"parameters": module.state_dict(), "optimizer": optimizer.state_dict()}
                _save({"format_version": 1, "identity": identity, "step": step, **state}, path)
                with torch.no_grad():
                    row = {"step": step, "loss": fmean(losses)} | measure()
                _append(row, plan.out / LOG)
                plan.report_row(row)
                losses.clear()
    module.requires_grad_(False)
    accelerator.wait_for_everyone()
    return accelerator.is_main_process


def _append(row: dict[str, float], path: Path) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, row)
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def _save(state: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".part").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".part").replace(path)
