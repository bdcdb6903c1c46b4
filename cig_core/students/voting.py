"""The networks that a student can be. Their layers' names and shapes are part of the stored format."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cig_core.errors import refusing

_GREY, _CONTRAST = 0.45, 0.25  # about the mean and the standard deviation of photographs
_CODE_SHARPNESS = 6.0  # an inverse temperature. It is low, since noise would flip a sharp choice between two codes
_CODE_WEIGHT = 0.5  # beside 1 for the network's own estimate
_DEPARTURE = 0.85  # an answer's distance from the centre, over the teacher's usual one


@dataclass(frozen=True)
class Architecture:
    body: Callable[[bool], nn.Sequential]  # given whether to start from published weights; it gives a feature map
    width: int  # that map's channels
    size: int  # the input's side, unless the user chooses another
    adam_rate: float
    muon_rate: float


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def _resnet18(pretrained: bool) -> nn.Sequential:
    import timm

    name = "resnet18.a1_in1k"
    with refusing(f"could not load {name}, which the student starts from"):
        net: Any = timm.create_model(name, pretrained=pretrained)
    # On a small picture the last stage sees 2×2 places, yet holds three quarters of the weights. It is left out.
    stages = [net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2, net.layer3]
    return nn.Sequential(*stages, *_convolution(256, 768, kernel=1))


def _tiny(_: bool) -> nn.Sequential:
    return nn.Sequential(
        *_convolution(3, 16, stride=2),
        *_convolution(16, 32, stride=2),
        *_convolution(32, 64, stride=2),
        *_convolution(64, 64),
        *_convolution(64, 128, kernel=1),
    )


ARCHITECTURES = {
    "resnet18": Architecture(_resnet18, width=768, size=64, adam_rate=1e-3, muon_rate=0.018),
    "tiny": Architecture(_tiny, width=128, size=32, adam_rate=1e-2, muon_rate=0.1),
}


class StudentNetwork(nn.Module):
    """Estimates how the teacher's unit feature departs from the usual one, and the feature's length."""

    centre: Tensor  # (d,): the mean of the teacher's unit features
    spread: Tensor  # their mean distance from it
    length: Tensor  # the features' mean length
    codes: Tensor | None  # (codes, d): typical departures from the centre, which steady the answer

    def __init__(self, architecture: str, dimension: int, pretrained: bool = False, codes: int = 0) -> None:
        super().__init__()
        self.architecture, kind = architecture, ARCHITECTURES[architecture]
        self.body = kind.body(pretrained).to(memory_format=torch.channels_last)
        self.head = nn.Sequential(nn.BatchNorm1d(kind.width), nn.Linear(kind.width, dimension + 1))
        self.register_buffer("centre", torch.zeros(dimension))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("length", torch.ones(()))
        self.register_buffer("codes", torch.zeros(codes, dimension) if codes else None)

    def estimate(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The departure (B, d), in units of `spread`, and the logarithm (B,) of the length over the usual one."""
        pixels = ((images - _GREY) / _CONTRAST).to(next(self.body.parameters()).dtype)
        pooled = self.body(pixels.contiguous(memory_format=torch.channels_last)).float().mean(dim=(2, 3))
        with torch.autocast(images.device.type, enabled=False):
            outputs = self.head(pooled) / len(self.centre) ** 0.5
        return outputs[:, :-1], outputs[:, -1]

    def direction(self, departures: Tensor) -> Tensor:
        return F.normalize(self.centre + self.spread * departures, dim=1)

    def forward(self, images: Tensor) -> Tensor:
        departures, log_length = self.estimate(images)
        return self._steadied(self.direction(departures)) * self.length * log_length.exp()[:, None]

    def _steadied(self, directions: Tensor) -> Tensor:
        """Turns each departure towards the codes that it resembles, so that noisy copies agree more often. It also
        gets a fixed length: an unsure estimate shrinks to the centre, where the text would outweigh the picture."""
        if self.codes is None:
            return directions
        own = F.normalize(directions - self.centre, dim=1)
        shares = (_CODE_SHARPNESS * own @ F.normalize(self.codes, dim=1).T).softmax(dim=1)
        typical = F.normalize(shares @ self.codes, dim=1)
        return self.direction(_DEPARTURE * F.normalize(own + _CODE_WEIGHT * typical, dim=1))

    def freeze(self, dtype: torch.dtype) -> "StudentNetwork":
        """Ends training. Each batch norm is folded into the convolution before it, and the body takes `dtype`."""
        self.eval()
        for module in list(self.body.modules()):
            children = list(module.named_children())
            for (name, layer), (next_name, following) in pairwise(children):
                if isinstance(layer, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                    setattr(module, name, fuse_conv_bn_eval(layer, following))
                    setattr(module, next_name, nn.Identity())
        self.body.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self.requires_grad_(False)
