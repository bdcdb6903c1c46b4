"""What commit 27ba37d released keeps working. That commit wrote the files in 27ba37d/; never make them again."""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
import typer

import cig_audit
from certify.noise import NoisyFront
from cig_audit.cli import app
from cig_audit.gate.rules import Rule
from cig_audit.settings.run import Settings
from cig_core.batches import Batches
from tests.support.world import final, results

RELEASED = Path(__file__).with_name("27ba37d")
INTERFACE, GOLDEN = (json.loads((RELEASED / f"{name}.json").read_bytes()) for name in ("interface", "golden"))
PLUGIN_FLAGS = (
    "--n 200 --sigma 0.1 --offset none --offset text --offset query --offset-steps 4 "
    "--attack-queries 4 --attack-steps 1 --attack-radius 1 --attack-linf 1"
)


def test_every_released_name_is_still_public():
    assert set(INTERFACE["names"]) <= set(cig_audit.__all__)
    assert all(callable(getattr(cig_audit, name)) for name in cig_audit.__all__)


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_signature_gains_only_parameters_with_defaults(name):
    parameters = inspect.signature(reduce(getattr, name.split("."), cig_audit)).parameters.values()
    now = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]
    released = INTERFACE["signatures"][name]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert all(each in now for each in released)
    assert all(each in released or each[2] is not None or each[1] == "VAR_KEYWORD" for each in now)


# `train` took these and did nothing with them, so it now refuses them.
IGNORED_BY_TRAIN = {
    *"--base --captioner --composer --fusion --fusion-weight --generator-gradient --generator-steps --guidance".split(),
    *"--instruction --inversion --pixels --pseudo-targets --retriever --rewriter --text-weight".split(),
}


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_no_flag_is_lost(command):
    parameters = typer.main.get_command(app).commands[command].params
    now = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(INTERFACE["flags"][command]) - now == (IGNORED_BY_TRAIN if command == "train" else set())


def test_the_keys_of_settings_and_rules_keep_their_defaults():
    now = {"settings": Settings.model_validate({}).stored(), "gate": Rule.model_construct().model_dump(mode="json")}
    for kind, defaults in now.items():
        assert {key: defaults[key] for key in INTERFACE[kind]} == INTERFACE[kind]


def test_the_noise_is_the_same_to_the_last_bit():
    x, front = (torch.arange(12) / 16).view(3, 2, 2), NoisyFront(0.25, 7, Batches(4))
    for purpose, values in GOLDEN["noise"].items():
        assert front.copies(x, front.stream(x, purpose), range(5, 7))[0].flatten().tolist() == values
    assert [each.random() for each in front.copies(x, front.stream(x, "bound"), range(5, 7))[1]] == GOLDEN["latent"]


def assert_golden(folder, name, tolerance):
    keys = ("query", "offset", "k", "method", "target", "status")
    now = {tuple(row[key] for key in keys): row["radius"] for row in final(results(folder))}
    released = {tuple(row[:-1]): row[-1] for row in GOLDEN[name]}
    assert any(released.values())
    assert {key: now.get(key) for key in released} == pytest.approx(released, abs=tolerance)


def test_a_plugin_gets_the_same_certificates(cli, world):
    world.ask(
        "q0,ref-0.png,a,item-00", "q1,ref-1.png,bb,item-05|item-01", "q2,ref-2.png,ccc,", "q3,ref-3.png,a,item-03"
    )
    ran = cli("run", world.flags(f"{RELEASED / 'plugin.py'}:Waves")[:8], PLUGIN_FLAGS)
    assert ran.code == 0, ran.err
    assert_golden(world.root / "run", "plugin", 1e-6)


@pytest.mark.parametrize("name", ["plugin", "sum"])
def test_its_unfinished_runs_still_open(tmp_path, name):
    shutil.copy(RELEASED / f"{name}.sqlite", tmp_path / "run.sqlite")
    content = cig_audit.results(tmp_path)
    assert (content["complete"], len(content["queries"])) == (False, 1)


@pytest.mark.parametrize(("composer", "n"), [("sum", 1000), ("cig", 50)])
def test_the_demo_model_gets_the_same_certificates(cli, tmp_path, composer, n):
    ran = cli(f"demo --composer {composer} --subset 2 --n {n} --attack none --out", tmp_path / "run")
    assert ran.code == 0, ran.err
    assert_golden(tmp_path / "run", composer, 1e-4)  # a network's float32 rounds differently on other processors
