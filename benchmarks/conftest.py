"""Shared by the benchmarks. Each prints its figures at the end, beside the hardware."""

import pytest
import torch

from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.provenance import hardware
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.settings.plans import demo_plan

FIGURES = []


@pytest.fixture
def note(request, benchmark):
    def add(text):
        FIGURES.append(f"{request.node.name}: {text}")
        benchmark.extra_info.setdefault("figures", []).append(text)

    return add


@pytest.fixture
def demo_session():
    def open_(**flags):
        settings = demo_plan({"composer": "sum", **flags}).runs[0]
        return PreparedRun.open(settings, read_inputs(settings.data))

    return open_


def pytest_terminal_summary(terminalreporter):
    devices = ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",)
    terminalreporter.section(f"figures on {' and '.join(hardware(torch.device(name)) for name in devices)}")
    for line in FIGURES:
        terminalreporter.line(line)
