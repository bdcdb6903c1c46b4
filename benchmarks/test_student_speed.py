"""The default student against the tower that it replaces, SigLIP B/16 as transformers runs it. Weights are random."""

import copy

import torch
from transformers import SiglipVisionConfig, SiglipVisionModel

from benchmarks.measuring import fastest
from certify.noise import NoisyFront, Stream
from cig_core.batches import Batches
from cig_core.models.kernels import cpu_has_bf16
from cig_core.retriever import BoundQuery, Staged
from cig_core.students.voting import ARCHITECTURES, StudentNetwork

SAMPLES, STOCK_SAMPLES, SIGMA = 2000, 8, 0.32
DTYPES = (torch.float32, torch.bfloat16) if cpu_has_bf16() else (torch.float32,)


def student_sampler(dtype):
    size = ARCHITECTURES["resnet18"].size
    query, x = BoundQuery(Staged(StudentNetwork("resnet18", 768).freeze(dtype))), torch.rand(3, size, size)
    front = NoisyFront(SIGMA, 0, Batches(Batches.size_for(size, x.device), side_by_side=True))
    return lambda: front.sample(query, x, Stream.of("bench"), range(SAMPLES))


def stock_sampler(tower, dtype):
    tower, x = copy.deepcopy(tower).to(dtype), torch.rand(3, 224, 224)
    return lambda: tower(pixel_values=(x + SIGMA * torch.randn(STOCK_SAMPLES, 3, 224, 224)).to(dtype))


@torch.no_grad()
def test_student_against_stock_siglip(benchmark, note):
    tower = SiglipVisionModel(SiglipVisionConfig()).eval()  # the default configuration is B/16 at 224 pixels
    works = {f"student {dtype}": student_sampler(dtype) for dtype in DTYPES}
    works |= {f"stock {dtype}": stock_sampler(tower, dtype) for dtype in DTYPES}
    times = benchmark.pedantic(fastest, [2], works, rounds=1)
    for dtype in DTYPES:
        ours, stock = SAMPLES / times[f"student {dtype}"], STOCK_SAMPLES / times[f"stock {dtype}"]
        note(f"in {dtype}, {ours:,.0f} samples/s is {ours / stock:.0f} times stock SigLIP's {stock:.2f}")
