"""Expected work, in units whose duration a forecast can measure."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Cost:
    """Each counts single images. A gradient includes its forward pass. The plain ones run one image at a time."""

    plain_forwards: float = 0.0
    plain_gradients: float = 0.0
    smoothed_forwards: float = 0.0
    smoothed_gradients: float = 0.0
    text_bindings: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Cost":
        return Cost(*(times * count for count in astuple(self)))
