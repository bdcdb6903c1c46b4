"""What a command says before it starts, of the processor and of the queries' text."""

from dataclasses import replace

import pytest

from cig_audit.audit import forecast
from cig_audit.audit.prepared import TEXT_IGNORED, PreparedRun
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.settings.plans import demo_plan
from cig_audit.settings.spec import PipelineSpec
from tests.support.world import results


@pytest.fixture(scope="module")
def demo_run():
    settings = demo_plan({"composer": "sum", "subset": 1, "device": "cpu"}).runs[0]
    return PreparedRun.open(settings, read_inputs(settings.data))


@pytest.mark.parametrize(
    ("has_bf16", "precision", "advice"),
    [
        (True, "float32", "This processor has bf16"),
        (True, "bf16", None),
        (False, "bf16", "only emulates bf16"),
        (False, "float32", None),
    ],
)
def test_the_forecast_says_whether_the_processor_has_bf16(demo_run, monkeypatch, has_bf16, precision, advice):
    monkeypatch.setattr(forecast, "cpu_has_bf16", lambda: has_bf16)
    settings = demo_run.settings.changed(model="ViT-B-32", precision=precision)
    said = forecast.in_words(replace(demo_run, context=replace(demo_run.context, spec=PipelineSpec.of(settings))), 1)
    assert advice in said if advice else "bf16" not in said


def test_ignoring_the_text_is_never_silent(cli, world):
    model = ["--model", "demo", "--composer", "image", "--gallery", world.gallery]
    for command in (
        ["search", "--reference", "item-00", "--text", "red"],
        ["evaluate", "--queries", world.queries],
        ["run", *world.flags()[2:6], "--n", "20", "--subset", "1", "--attack", "none"],
    ):
        assert TEXT_IGNORED in " ".join(cli(command, model).err.split())
    assert TEXT_IGNORED in results(world.root / "run")["provenance"]["notices"]
