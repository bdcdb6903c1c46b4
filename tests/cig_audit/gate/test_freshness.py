"""A gate on audit.toml must not pass a run that an earlier build left."""

import shutil

import pytest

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
    assert (code, "were not compared" in text) == (0, True)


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
