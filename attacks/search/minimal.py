"""The search for the smallest change that wins."""

import numpy as np
import torch

from attacks.search.pgd import Attack

_ROUNDS = 4
_WIDENINGS = 3
_WIDTH = 4  # budgets a round
MOST_TRIALS = (_ROUNDS + 1 + _WIDENINGS) * _WIDTH


def narrow(attack: Attack) -> None:
    """Goes on from a first set of trials: widens the budget until one wins, then closes in on it from below.

    Each round starts from the best change so far. A last round restarts from random points just below it, in case
    that change lies in a poor basin.
    """
    x, whole = attack.x, attack.x.numel() ** 0.5 if attack.norm == "l2" else 1.0
    for _ in range(_WIDENINGS):
        largest = max(trial.budget for trial in attack.trials)
        if attack.best is None and largest < whole:
            attack.try_budgets(sorted({min(whole, largest * 2**i) for i in range(1, _WIDTH + 1)}))
    for round_ in range(_ROUNDS + 1):
        if (best := attack.best) is None or (high := getattr(best, attack.norm)) == 0:
            return
        if round_ == _ROUNDS:
            budgets = [0.97 * high] * _WIDTH
            attack.try_budgets(budgets, x + 0.97 * high * attack.random_changes(_WIDTH))
            return
        # A budget that failed may win from a better start, so the bracket reaches a little below it.
        failed = [trial.budget for trial in attack.trials if not trial.won and trial.budget < high]
        low = max(failed) * (1 - 0.3 / 2**round_) if failed else high / 32
        budgets = np.geomspace(low, high, _WIDTH + 1, endpoint=False)[1:].tolist()
        attack.try_budgets(budgets, torch.stack([x + (best.image - x) * budget / high for budget in budgets]))
