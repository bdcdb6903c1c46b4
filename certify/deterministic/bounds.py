"""How far the lead of a target over a rival can fall, while the picture stays in a ball about x. All is float64.

The lead is (h + w)·(v_t − v_j). Only c·relu(z) depends on the picture, where z = W₁x + b₁ and c = W₂ᵀ(v_t − v_j).
A pair is given by its *direction*, basisᵀ(v_t − v_j), from which c follows. There are three bounds on the fall. Each is
sound by itself, and each costs more for a pair, and is usually tighter, than the one before:

- `ellipsoid` is one matrix for all pairs, which clears most of a gallery;
- `by_tangent` takes the gradient at x, and adds what the units that switch on or off can do;
- `by_relaxation` is the better of Fast-Lin's linear relaxation (Weng et al., 2018) and plain intervals.

Where the pictures' looks φ count too, the lead gains 2φ(x)·(φ_t − φ_j). `by_looks` bounds the fall of that term, and is
added to any of the three.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from cig_core.data.queries import Rows
from cig_core.students.mlp import HiddenUnits, Mlp
from cig_core.students.weighing import Looks, Weighing

_JITTER = 1e-9  # of a Gram matrix's trace. It is far above the rounding error of the matrix and of its factor
_TINY = 1e-150


class Weights:
    """What the bounds need of a network, whatever the picture."""

    def __init__(self, network: Mlp, looks: Looks | None = None) -> None:
        self.network = network
        self.groups = network.groups
        self.looks = looks or Looks(Weighing(), network.size, network.mix.device)
        self.mix = network.mix.T.contiguous()  # (features, directions)
        self.absolute = [units.weight.abs() for units in self.groups]
        self.lengths = [units.weight.norm(dim=1) / units.group.shrink for units in self.groups]  # of W₁'s rows

    def by_group(self, c: Tensor) -> list[Tensor]:
        """(n, features) -> for each group, (n, cells², 1, filters)."""
        parts = c.split([units.features for units in self.groups], dim=1)
        return [part.unflatten(1, (-1, 1, len(units.bias))) for part, units in zip(parts, self.groups, strict=True)]

    def gradients(self, c: Tensor, slopes: list[Tensor]) -> Tensor:
        """W₁ᵀ(a ⊙ c), (n, D), where `slopes` holds each group's a."""
        parts = zip(self.groups, self.by_group(c), slopes, strict=True)
        return reduce(torch.add, (_gradients(units, part, a) for units, part, a in parts))


class Tangent:
    """The network's first layer, and its Jacobian, at one picture."""

    def __init__(self, weights: Weights, x: Tensor) -> None:
        self.weights = weights
        self.x = x
        self.looks = weights.looks(x[None])[0]
        self.z = [units.before_relu(x[None])[0] for units in weights.groups]
        self.on = [(z > 0).to(z.dtype) for z in self.z]

    @cached_property
    def jacobian(self) -> Tensor:
        """(directions, D). It is `gradients` of every row of the mix, as one product for each cell."""
        weights, parts = self.weights, []
        for units, mix, on in zip(weights.groups, weights.by_group(weights.network.mix), self.on, strict=True):
            active = (on.transpose(1, 2) / on.shape[1])[..., None] * units.weight[:, None]  # (cell, filter, patch, ·)
            parts.append(units.patches_transposed((mix[:, :, 0].transpose(0, 1) @ active.flatten(2)).transpose(0, 1)))
        return reduce(torch.add, parts)

    def pairs(self, differences: Tensor) -> "Pairs":
        """From the target's columns less each rival's."""
        network = self.weights.network
        directions = differences[:, : len(network.basis)] @ network.basis
        looks = differences[:, len(network.basis) :][:, : len(self.looks)]
        return Pairs(directions @ network.mix, directions @ self.jacobian, looks)

    @cached_property
    def gram_of_box(self) -> Tensor:
        return _gram_of_sum(self.jacobian.T)

    @cached_property
    def gram_of_sphere(self) -> Tensor:
        return self.jacobian @ self.jacobian.T


@dataclass(frozen=True)
class Pairs:
    """A target against each of n rivals, as far as that is the same in every ball."""

    c: Tensor  # (n, features)
    gradients: Tensor  # (n, D): of each lead, at x
    looks: Tensor  # (n, width): φ_t − φ_j

    def __getitem__(self, which: Rows) -> "Pairs":
        return Pairs(self.c[which], self.gradients[which], self.looks[which])


@dataclass(frozen=True)
class Ellipsoid:
    """The fall along a direction is at most ‖direction · axes‖₂ − direction · shift."""

    axes: Tensor
    shift: Tensor


class Ball:
    """A set of changes δ to the picture. `changes` holds, for each group, the least and the greatest W₁δ."""

    def __init__(self, tangent: Tangent, changes: list[tuple[Tensor, Tensor]]) -> None:
        self.tangent = tangent
        self.weights = tangent.weights
        self.ranges = [(z + least, z + greatest) for z, (least, greatest) in zip(tangent.z, changes, strict=True)]

    def linear_fall(self, gradients: Tensor) -> Tensor:
        """The greatest −g·δ, for each row g."""
        raise NotImplementedError

    def linear_gram(self) -> Tensor:
        """G with (directionᵀ J δ)² ≤ directionᵀ G direction, where J is the Jacobian."""
        raise NotImplementedError

    def looks_reach(self) -> float:
        """The most by which 2φ can move, in ℓ2."""
        raise NotImplementedError

    def by_looks(self, differences: Tensor) -> Tensor:
        """For each row φ_t − φ_j, by Cauchy–Schwarz."""
        return self.looks_reach() * differences.norm(dim=1)

    @cached_property
    def excess(self) -> Tensor:
        """A ReLU is convex, so each feature lies above its tangent. This is by how much at most: (features,)."""
        parts = zip(self.tangent.on, self.ranges, strict=True)
        return _features([torch.lerp(upper, -lower, on).relu_() for on, (lower, upper) in parts])

    def by_tangent(self, pairs: Pairs) -> Tensor:
        return self.linear_fall(pairs.gradients) - pairs.c.clamp(max=0) @ self.excess

    def ellipsoid(self) -> Ellipsoid:
        """It holds `by_tangent`'s set, in which each feature's excess is half its most, give or take as much."""
        switching = self.excess > 0
        halves = self.weights.mix[switching] * self.excess[switching, None] / 2
        grams = [self.linear_gram(), _gram_of_sum(halves)]
        # Cauchy–Schwarz: (Σ √q_i)² ≤ (Σ s_i)(Σ q_i / s_i) for any s_i > 0.
        sizes = [gram.trace().sqrt() + _TINY for gram in grams]
        gram = (sizes[0] + sizes[1]) * (grams[0] / sizes[0] + grams[1] / sizes[1])
        gram.diagonal().add_(_JITTER * gram.trace() + _TINY)
        return Ellipsoid(torch.linalg.cholesky(gram), halves.sum(dim=0))

    def by_relaxation(self, c: Tensor) -> Tensor:
        return torch.minimum(self.by_lines(c), self.by_intervals(c))

    def by_lines(self, c: Tensor) -> Tensor:
        """Where l < 0 < u, a·z ≤ relu(z) ≤ a·(z − l) with a = u/(u − l). Elsewhere the same a is 0 or 1, and exact."""
        slopes, below, above = self._lines
        return self.linear_fall(self.weights.gradients(c, slopes)) + c.relu() @ below + (-c).relu() @ above

    def by_intervals(self, c: Tensor) -> Tensor:
        down, up = self._intervals
        return c.relu() @ down + (-c).relu() @ up

    @cached_property
    def _lines(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """The slopes; and at x, how far each feature lies above the lower line, and below the upper one."""
        slopes, below, above = [], [], []
        for z, (lower, upper) in zip(self.tangent.z, self.ranges, strict=True):
            on, off = upper.relu(), (-lower).relu()
            a = on / (on + off + _TINY)
            gap = z.relu() - a * z
            slopes.append(a)
            below.append(gap)
            above.append(a * off - gap)
        return slopes, _features(below), _features(above)

    @cached_property
    def _intervals(self) -> tuple[Tensor, Tensor]:
        """How far each feature can go down, and up."""
        now = _features([z.relu() for z in self.tangent.z])
        least, greatest = (_features([ends[end].relu() for ends in self.ranges]) for end in (0, 1))
        return now - least, greatest - now


class Box(Ball):
    """No value moves by more than ε, and each stays in [0, 1]."""

    def __init__(self, tangent: Tangent, epsilon: float) -> None:
        self.epsilon = epsilon
        down, up = tangent.x.clamp(max=epsilon), (1 - tangent.x).clamp(max=epsilon)
        self.middle, self.half = (up - down) / 2, (up + down) / 2
        least, greatest = tangent.weights.looks.between((tangent.x - down)[None], (tangent.x + up)[None])
        self.looks_down, self.looks_up = 2 * (tangent.looks - least[0]), 2 * (greatest[0] - tangent.looks)
        changes = []
        for units, absolute in zip(tangent.weights.groups, tangent.weights.absolute, strict=True):
            middle, half = units.patches(torch.stack([self.middle, self.half]))
            moved, reach = F.linear(middle, units.weight), F.linear(half, absolute)
            changes.append((moved - reach, moved + reach))
        super().__init__(tangent, changes)

    def linear_fall(self, gradients: Tensor) -> Tensor:
        return gradients.abs() @ self.half.flatten() - gradients @ self.middle.flatten()

    def linear_gram(self) -> Tensor:
        return self.epsilon**2 * self.tangent.gram_of_box

    def looks_reach(self) -> float:
        return float(torch.maximum(self.looks_down, self.looks_up).norm())

    def by_looks(self, differences: Tensor) -> Tensor:
        """By intervals, which are exact for the thumbnail where its cells share no pixel."""
        return differences.relu() @ self.looks_down + (-differences).relu() @ self.looks_up


class Sphere(Ball):
    """‖δ‖₂ ≤ ε."""

    def __init__(self, tangent: Tangent, epsilon: float) -> None:
        self.epsilon = epsilon
        super().__init__(tangent, [(-epsilon * lengths, epsilon * lengths) for lengths in tangent.weights.lengths])

    def linear_fall(self, gradients: Tensor) -> Tensor:
        return self.epsilon * gradients.norm(dim=1)

    def linear_gram(self) -> Tensor:
        return self.epsilon**2 * self.tangent.gram_of_sphere

    def looks_reach(self) -> float:
        return 2 * self.epsilon * self.weights.looks.lipschitz


def _features(values: list[Tensor]) -> Tensor:
    """From a value for each unit to one for each feature."""
    return torch.cat([each.mean(dim=1).flatten() for each in values])


def _gradients(units: HiddenUnits, c: Tensor, slopes: Tensor) -> Tensor:
    return units.patches_transposed((c / slopes.shape[1] * slopes) @ units.weight)


def _gram_of_sum(rows: Tensor) -> Tensor:
    """G with (Σ |g_i·d|)² ≤ dᵀGd, by Cauchy–Schwarz: G = (Σ ‖g_i‖) Σ g_i g_iᵀ / ‖g_i‖."""
    lengths = rows.norm(dim=1, keepdim=True) + _TINY
    return lengths.sum() * (rows.T @ (rows / lengths))
