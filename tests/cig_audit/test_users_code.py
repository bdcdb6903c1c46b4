"""A user's own bounds and attacks."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import cig_audit
from cig_core.factories import UsersFunction
from tests.support import researcher
from tests.support.manual import follow
from tests.support.researcher import TRUE_LINF, TRUE_RADIUS, Plane, hoeffding, one_step, overspending, twice
from tests.support.world import ROOT, final, select

OBJECTS = {"retriever": Plane, "gallery": researcher.GALLERY, "queries": researcher.QUERIES}
SETTINGS = OBJECTS | {"sigma": 0.1, "n": 500, "k": 1, "attack_steps": 5, "attack_radius": [0.5 * TRUE_RADIUS]}
AROUND_THE_TRUTH = {
    "attack_radius": [0.9 * TRUE_RADIUS, 1.5 * TRUE_RADIUS],
    "attack_linf": [255 * 0.9 * TRUE_LINF, 255 * 1.5 * TRUE_LINF],
    "attack_retriever": ["plain", "smoothed"],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reports.figures.drawing.for_page", lambda chart, panel: b"")  # as in each test
        return cig_audit.run(SETTINGS, bound=[twice, hoeffding], out=tmp_path_factory.mktemp("bounds") / "run")


def audited(folder, **keys):
    return cig_audit.results(cig_audit.run(SETTINGS | keys, out=folder))


def test_a_sound_bound_is_plotted_and_verified(run):
    (row,) = final(cig_audit.results(run), method="hoeffding")
    assert 0 < row["radius"] < TRUE_RADIUS
    points = cig_audit.figure_data(run, "certified", method=["text-margin", "hoeffding"])
    (own,) = {point["series"] for point in points if "hoeffding" in point["series"]}
    assert "(yours)" in own
    assert max(point["x"] for point in points if point["series"] == own and point["y"] == 1) == row["radius"]
    page = (run / "report.html").read_text()
    assert "hoeffding (yours)" in page
    assert "No attack tested your own" not in page
    assert cig_audit.verify(run, bound=[hoeffding, twice], **OBJECTS)
    by_file = [f"{researcher.__file__}:{name}" for name in ("hoeffding", "twice")]
    assert cig_audit.verify(run, bound=by_file, **OBJECTS)


def test_a_bound_of_twice_the_true_radius_is_contradicted_with_its_picture(run, cli):
    content = cig_audit.results(run)
    (attack,) = [row for row in content["attacks"] if row["contradicts_bound"]]
    assert (attack["contradicts_bound"], attack["retriever"], attack["contradicts"]) == ("twice", "smoothed", [])
    picture = torch.from_numpy(np.load(run / attack["file"]))
    assert TRUE_RADIUS < (picture - 128 / 255).norm() < 2 * TRUE_RADIUS
    assert Plane().embed_query(picture[None], "")[0, 0] < 0
    (finding,) = select(content["findings"], rule="bound/contradicted")
    assert "twice" in finding["title"]
    assert [each["file"] for each in finding["evidence"]] == [attack["file"]]
    assert "twice (yours, contradicted)" in (run / "report.html").read_text()
    reported = cli("report", run)
    assert (reported.code, f"your bound twice, with the picture {attack['file']}" in reported.out) == (0, True)


def test_only_a_rule_that_names_a_bound_is_judged_by_it(run, cli):
    def gate(method, radius):
        return cli("gate", run, f"--method {method} --radius {radius} --min-certified-recall 1")

    assert [gate(method, 0.001).code for method in ("quantile", "hoeffding", "twice")] == [0, 0, 1]
    assert "contradict" in gate("twice", 0.001).out
    assert gate("quantile", 1.5 * TRUE_RADIUS).code == 1
    assert cli("gate", run, f"--radius {0.5 * TRUE_RADIUS} --min-attacked-recall 1").code == 0


@pytest.mark.parametrize("deployed", ["smoothed", "served"])
def test_a_bound_changes_nothing_that_is_said_of_the_retriever(tmp_path, cli, deployed):
    def vandal(samples, gallery, target, *, text, sigma, k, alpha):
        for array in (samples, gallery, text):
            array[:] = np.random.rand(*array.shape)  # noqa: NPY002
        return np.inf

    without = audited(tmp_path / "a" / "run", deployed=deployed)
    with_it = audited(tmp_path / "b" / "run", deployed=deployed, bound=vandal)
    assert [row for row in with_it["certificates"] if row["method"] != "vandal"] == without["certificates"]
    assert [row for row in with_it["attacks"] if not row["contradicts_bound"]] == without["attacks"]
    for key in ("methods", "headline_method"):
        assert with_it["provenance"][key] == without["provenance"][key]
    assert cli("gate", tmp_path / "b" / "run", f"--radius {2 * TRUE_RADIUS} --min-certified-recall 1").code == 1


def test_a_bound_gets_what_certify_samples_takes(world, audit, tmp_path):
    """With an excluded item, a second target and a tie, so that its gallery is not the run's."""
    (tmp_path / "mine.py").write_text(
        "import cig_audit\ndef mine(*given, **keys): return cig_audit.certify_samples(*given, **keys).radius"
    )
    shutil.copy(world.gallery / "item-05.png", world.gallery / "twin.png")
    world.ask(
        "a,ref-5.png,x,item-05,item-01", "b,ref-6.png,y,item-06|item-02,", header="id,reference,text,target,exclude"
    )
    content = audit(f"--bound {tmp_path}/mine.py:mine --k 1 --k 2 --sigma 0.1", retriever="with_text")
    ours, theirs = ([row["radius"] for row in final(content, method=name)] for name in ("quantile", "mine"))
    assert theirs == pytest.approx(ours, abs=1e-9)
    assert sorted(radius > 0 for radius in ours) == [False, True, True, True]


def test_stored_code_runs_only_when_it_is_named_again(world, audit, cli, tmp_path):
    code, mark = tmp_path / "mine.py", tmp_path / "ran"
    source = f"open({str(mark)!r}, 'w')\nSIZE = 0.01\ndef mine(*given, **keys): return min(SIZE for _ in given)\n"
    code.write_text(source + "def idle(loss, x, *, budget, norm): return x")
    named = f"--bound {code}:mine --attack-with {code}:idle --attack pgd --attack-queries 1 --attack-steps 1 --k 1"
    provenance = audit(named, "--deployed served")["provenance"]
    assert [*provenance["users_bounds"], *provenance["users_attacks"]] == ["mine", "idle"]
    assert str(tmp_path) not in json.dumps(world.results())
    mark.unlink()
    folder, retriever = world.root / "run", world.flags()[6:8]
    assert "name your own with --bound" in cli("verify", folder, retriever).err
    assert cli("report", folder).code == cli("gate", folder, "--k 1 --min-clean-recall 0").code == 0
    assert "mine" not in str(cig_audit.ServedRetriever(folder, retriever=retriever[1]).guarantee)
    assert not mark.exists()
    assert cli("verify", folder, retriever, f"--bound {code}:mine").code == 0
    code.write_text(source.replace("0.01", "0.02") + "def idle(loss, x, *, budget, norm): return x + 0")
    assert "the bound mine was" in cli("verify", folder, retriever, f"--bound {code}:mine").err
    assert "the attack idle was" in cli("run", world.flags(), named, "--deployed served").err


@pytest.mark.parametrize("attack", [one_step, f"{ROOT}/examples/foolbox_attack.py:foolbox_pgd"])
def test_an_attack_wins_just_beyond_the_true_radius(tmp_path, attack):
    content = audited(tmp_path, **AROUND_THE_TRUTH, attack_with=attack)
    rows = {(row["retriever"], row["norm"]): row for row in content["attacks"] if row["variant"]}
    assert {row["variant"] for row in rows.values()} <= {"one_step", "foolbox_pgd"}
    for retriever in ("plain", "smoothed"):
        assert TRUE_RADIUS < rows[retriever, "l2"]["breaking_radius"] <= 1.5 * TRUE_RADIUS
    assert TRUE_LINF < rows["plain", "linf"]["breaking_linf"] <= 1.5 * TRUE_LINF
    assert rows["smoothed", "l2"]["level"] == 0.001


def test_an_attack_that_exceeds_its_budget_wins_nothing(tmp_path):
    def moving_x(loss, x, *, budget, norm):
        x.data = one_step(loss, x.clone(), budget=10.0, norm=norm).detach()
        return x

    def not_a_number(loss, x, *, budget, norm):
        return x * torch.nan

    content = audited(tmp_path, **AROUND_THE_TRUTH, attack_with=[overspending, moving_x, not_a_number])
    theirs = [row for row in content["attacks"] if row["variant"]]
    assert [(row["outcome"], "exceeded its budget" in row["note"]) for row in theirs] == [("not-run", True)] * 9
    assert {row["outcome"] for row in select(content["attacks"], variant="")} == {"broken"}
    points = select(cig_audit.figure_data(tmp_path, "certified"), series="plain, PGD")
    assert [point["y"] for point in points] == [1, 1, 0]
    with pytest.raises(AssertionError, match="your attack overspending keeps to its budget"):
        cig_audit.assert_gate(tmp_path, radius=0.9 * TRUE_RADIUS, min_attacked_recall=1)


def test_an_attack_of_the_user_s_can_contradict_our_own_certificate(tmp_path, inflate):
    inflate("quantile", lambda bound, *given: replace(bound(*given), rho=2 * TRUE_RADIUS / 0.1))
    with pytest.raises(RuntimeError, match="contradicts a certificate"):
        audited(tmp_path, attack_with=one_step)
    assert (
        "quantile"
        in select(cig_audit.results(tmp_path)["attacks"], variant="one_step", retriever="smoothed")[0]["contradicts"]
    )


def test_a_digest_follows_what_a_function_uses_and_not_where_it_lies(tmp_path):
    source = "CONFIG = {'factor': 1}\nsize = 1\nclass Rule:\n  def __call__(self, n): return CONFIG['factor'] / n\n"
    source += "def mine(samples, *given, **keys): return Rule()(samples.size)"

    def digest(name, text):
        (tmp_path / name).write_text(text)
        return UsersFunction.load("bound", f"{tmp_path / name}:mine").digest

    assert digest("a.py", source) == digest("b.py", "\n" + source.replace("size = 1", "size = 2"))
    changes = [("'factor': 1", "'factor': 2"), ("/ n", "* n"), ("samples.size", "len(samples)")]
    assert digest("a.py", source) not in [digest("a.py", source.replace(*change)) for change in changes]


def quantile(*given, **keys):
    return 0


def returning(value, *given, **keys):
    return value


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bound": lambda *given, **keys: 0}, "must be a function with a name"),
        ({"bound": quantile}, '"quantile" is taken'),
        ({"bound": [twice, f"{researcher.__file__}:twice"]}, '"twice" is taken'),
        ({"bound": one_step}, "your bound one_step raised TypeError"),
        ({"bound": partial(returning, np.nan)}, "returned nan at n = 10"),
        ({"bound": partial(returning, np.ones(2))}, "return a radius, or 0 to abstain"),
        ({"bound": twice, "stop_at_radius": 0.1}, "takes no --bound"),
        ({"bound": twice, "k": 2, "keep": 1}, "mean of noisy embeddings"),
        ({"attack_with": partial(returning, None)}, "returned a NoneType, not a tensor"),
        ({"attack_with": one_step, "attack": "none"}, "--attack-with is an attack"),
    ],
)
def test_a_faulty_function_is_named_and_leaves_the_folder_free_for_its_repair(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        audited(tmp_path, **keys)
    assert not (tmp_path / "run.sqlite").exists()


def test_the_manual_s_page_runs(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=lambda _, names: [n for n in names if not n.endswith(".py")])
    follow(ROOT / "docs" / "python.md", cli, monkeypatch)
    content = cig_audit.results("runs/bounds")
    assert {row["contradicts_bound"] for row in content["attacks"]} == {None, "overconfident"}
    assert all(row["radius"] > 0 for row in final(content, method="hoeffding"))
    assert select(cig_audit.results("runs/attacks")["attacks"], variant="plain_pgd", outcome="broken")
