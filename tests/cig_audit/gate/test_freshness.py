"""A gate on audit.toml must not pass a run that an earlier build left."""

import shutil

import pytest

from cig_audit.settings.files import file_digests
from cig_audit.settings.run import DataSettings, Settings, locations
from tests.support.students import untrained_mlp_of
from tests.support.world import TOYS

SETTINGS = """
gallery = "gallery"
queries = "queries.csv"
out = "run"
retriever = "toys.py:linear"
n = 200
k = 1
attack = "none"
"""
RULE = "[[gate]]\nmin-clean-recall = 1\n"


@pytest.fixture
def config(world, cli):
    """The file of a run that has just passed its gate, after a flag overrode one of the file's settings."""
    shutil.copy(TOYS, world.root)
    (path := world.root / "audit.toml").write_text(SETTINGS + RULE)
    assert cli("run", path, "--n 100").code == 0
    assert cli("gate", world.root / "run", "--config", path).code == 0
    return path


@pytest.fixture
def gate(cli, config):
    def judge(*flags):
        ran = cli("gate", config.parent / "run", list(flags or ("--config", config)))
        return ran.code, " ".join((ran.out + ran.err).split())

    return judge


def test_a_changed_file_is_refused_whether_or_not_run_was_tried(cli, config, gate):
    for settings, said in {
        SETTINGS + "sigma = 0.5\n": "sigma was [0.25], and is now [0.5]",
        SETTINGS.replace("k = 1\n", ""): "k was [1], and is now [1, 5]",
        SETTINGS.replace(":linear", ":with_text"): "retriever was",
        SETTINGS + 'deployed = "served"\n': "deployed was plain",
    }.items():
        config.write_text(settings + RULE)
        code, text = gate()
        assert (code, said in text) == (2, True)
    config.write_text(SETTINGS + "sigma = 0.5\n" + RULE)
    assert (cli("run", config, "--n 100").code, gate()[0]) == (2, 2)
    config.write_text(SETTINGS + RULE.replace("1", "0.5"))  # other rules are no other audit
    assert gate()[0] == 0


def test_changed_queries_or_pictures_are_refused(world, gate):
    asked = world.queries.read_text()
    world.queries.write_text(asked.replace("item-03", "item-04"))
    assert "the queries changed" in gate()[1]
    world.queries.write_text(asked)
    shutil.copy(world.root / "ref-11.png", world.gallery / "item-11.png")
    assert "the gallery changed" in gate()[1]
    shutil.rmtree(world.gallery)
    world.queries.unlink()
    code, text = gate()  # as in a later job of the build, which has only the run
    assert (code, "not compared with what the run read: the gallery and queries" in text) == (0, True)


def test_every_setting_that_names_a_local_model_or_code_has_a_digest_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "given", lambda self: given)
    for key in {*locations(Settings)} - {*locations(DataSettings), "pseudo_targets", "service"}:
        given = {key: (file := tmp_path / key)}
        digests = []
        for content in ("one", "two"):
            file.write_text(content)
            digests.append(file_digests(Settings.model_validate({}))[key.replace("_", "-")])
        assert digests[0] != digests[1], key


def test_a_changed_student_plugin_helper_or_weights_file_is_refused_and_nothing_is_run(cli, world):
    root = world.root
    (root / "parts").mkdir()
    shutil.copy(TOYS, root / "parts" / "toys.py")
    (root / "parts" / "choice.py").write_text('from .toys import linear\nWEIGHTS = "weights.npy"\n')
    (root / "weights.npy").write_text("1")
    (root / "plugin.py").write_text("from parts.choice import linear\n")
    untrained_mlp_of(root / "student", retriever=f"{root / 'plugin.py'}:linear")
    (config := root / "audit.toml").write_text(SETTINGS.replace("toys", "plugin") + 'hardened = "student"\n' + RULE)
    assert cli("run", config).code == 0
    gate = ["gate", root / "run", "--config", config, "--min-clean-recall", "0"]
    ran = cli(gate)
    assert (ran.code, "by a name that it computes" in ran.out) == (0, True)
    for name in ("plugin.py", "parts/choice.py", "parts/toys.py", "weights.npy", "student/student.safetensors"):
        before = (root / name).read_bytes()
        (root / name).write_bytes(before + b"\nraise SystemExit(9)\n")
        ran = cli(gate)
        assert (ran.code, "changed" in ran.err) == (2, True), name
        (root / name).write_bytes(before)
    assert cli(gate).code == 0
    shutil.rmtree(root / "student")
    ran = cli(gate)
    assert (ran.code, "are gone" in " ".join(ran.err.split())) == (2, True)


def test_a_retriever_that_run_refused_is_not_passed(cli, config, gate):
    plugin = config.parent / "toys.py"
    plugin.write_text(TOYS.read_text() + "\n\nlinear = with_text\n")
    assert cli("run", config, "--n 100").code == 2
    code, text = gate()
    assert (code, "left from an earlier audit" in text) == (2, True)
    code, text = gate("--min-clean-recall", "1")  # asked for by name, the old run can still be judged
    assert (code, "A later `cig-audit run` into this folder failed" in text) == (0, True)
    shutil.copy(TOYS, plugin)
    assert (cli("run", config, "--n 100").code, gate()[0]) == (0, 0)
