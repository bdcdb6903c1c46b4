"""Settings, the public interface, and the installed package."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from cig_audit.settings import options_of
from cig_audit.settings.plans import run_plan
from cig_audit.settings.reading import read_toml
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec
from cig_audit.store import read_run
from tests.support.world import ROOT, TOYS, results

STORED_STUDENT = ROOT / "tests" / "stored_students" / "v1"
GUARD_EXAMPLES = [ROOT / "examples" / name for name in ("shoes-cig-guarded.toml", "shoes-guard.toml")]
OTHER_EXAMPLES = sorted(set((ROOT / "examples").glob("*.toml")) - set(GUARD_EXAMPLES))


def python(*words, folder=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )


def test_a_file_gives_the_settings_and_flags_win(cli, world, monkeypatch):
    (world.root / "mine.py").write_text(TOYS.read_text())
    (config := world.root / "audit.toml").write_text(
        '\ufeffgallery = "gallery"\nqueries = "queries.csv"\nout = "run"\nretriever = "mine.py:linear"\n'
        'n = 50\nsigma = 0.5\nk = [3, 1]\nattack = "none"\nkeep-reference = true\n[[gate]]\nmin-clean-recall = 1\n',
        encoding="utf-8",
    )
    assert cli("run", config, "--sigma 0.2 --sigma 0.1 --no-keep-reference").code == 0
    wanted = {"n": 50, "sigma": [0.1, 0.2], "k": [1, 3], "keep_reference": False, "deployed": "plain"}
    assert wanted.items() <= world.results()["settings"].items()
    assert cli("evaluate --json", config).json()["Recall@1"] == 1
    monkeypatch.chdir(world.root)
    assert "choose one with --k" in cli("gate run").err  # so it found audit.toml


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sigmas = 1", 'unknown key "sigmas" (did you mean "sigma"?)'),
        ("n = 'many'", "n = 'many'"),
        ("n = ", "not valid TOML"),
        ("n\xa0= 100", "no-break spaces"),
        ("model = “demo”", "curly quotes"),
        ('index = "C:\\photos"', "write paths with /"),
        ('index = ""', "index is empty"),
        ("sigma = []", "sigma = []"),
        ("[[runs]]\nname = '../up'", "needs a name"),
    ],
)
def test_a_bad_file_is_explained(cli, world, content, message):
    (world.root / "audit.toml").write_text(content)
    ran = cli("run", world.root / "audit.toml", world.flags()[:8])
    assert (ran.code, message in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("flag", ["gallery", "out"])
def test_an_empty_path_does_not_mean_the_current_folder(cli, world, monkeypatch, flag):
    monkeypatch.chdir(world.root)
    ran = cli("run", world.flags(), [f"--{flag}", ""])
    assert (ran.code, f"{flag} is empty" in ran.err) == (2, True), ran.err


def test_several_runs_from_one_file(cli, world):
    (world.root / "audit.toml").write_text(
        '[[runs]]\nname = "low"\nsigma = 0.1\n[[runs]]\nname = "high"\nsigma = 0.5\n'
    )
    assert cli("run", world.root / "audit.toml", world.flags()).code == 0
    assert [world.results(f"run/{name}")["settings"]["sigma"] for name in ("low", "high")] == [[0.1], [0.5]]
    assert "The runs side by side" in (world.root / "run" / "report.html").read_text()


@pytest.mark.parametrize("config", OTHER_EXAMPLES, ids=lambda path: path.name)
def test_the_example_files_are_valid(config):
    keys = read_toml(config)
    needs_a_student = any("hardened" in each for each in (keys, *keys.get("runs", ())))
    student = {"hardened": STORED_STUDENT} if needs_a_student else {}
    assert all(settings.machine.out for settings in run_plan(config, student).runs)


def test_the_guarded_example_finds_its_guard_and_that_guards_student(tmp_path):
    (tmp_path / "examples").mkdir()
    for file in GUARD_EXAMPLES:
        shutil.copy(file, tmp_path / "examples")
    student = shutil.copytree(STORED_STUDENT, tmp_path / "runs" / "shoes-clip-mlp")
    (settings,) = run_plan(tmp_path / "examples" / "shoes-cig-guarded.toml", {}).runs
    spec = PipelineSpec.of(settings)
    assert (spec.retriever.composer, spec.retriever.keep, spec.guard.text_weight) == ("cig", 3, 2)
    assert spec.guard.hardened.samefile(student)


def test_every_setting_is_a_flag_and_is_in_the_manual(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    shown = re.sub(r"\x1b\[[\d;]*m", "", cli("run --help-all").out)
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    flags = [f"--{name.replace('_', '-')}" for name in options_of(Settings)]
    assert [flag for flag in flags if not all(re.search(rf"{flag}(?![\w-])", text) for text in (shown, manual))] == []


def test_help_leads_with_a_dozen_options_and_groups_the_rest(cli):
    first, *by_task = re.split("╭─ ", re.sub(r"\x1b\[[\d;]*m", "", cli("run --help-all").out))[2:]
    flags = re.findall(r"(?m)^│ (--[\w-]+)", first)
    assert (flags[:3], len(flags)) == (["--gallery", "--queries", "--out"], 12 + 1)  # and --help
    assert max(panel.count("\n│ --") for panel in by_task) <= 20


def test_an_audit_of_a_plugin_imports_no_library_of_models(world):
    script = (
        "import sys\nfrom cig_audit.cli import main\n"
        "try: main(sys.argv[1:])\n"
        "except SystemExit as stop: assert stop.code == 0\n"
        "assert not sys.modules.keys() & {'open_clip', 'timm', 'transformers', 'diffusers'}"
    )
    ran = python("-c", script, "run", *world.flags(), "--dry-run")
    assert ran.returncode == 0, ran.stderr


def test_help_report_and_gate_do_not_import_torch(audit, world):
    audit("--k 1")
    script = (
        "import sys\nfrom cig_audit.cli import main\n"
        "for words in ('--help', 'run --help', 'report run', 'gate run --max-abstention 1'):\n"
        "    try: main(words.split())\n"
        "    except SystemExit as stop: assert stop.code == 0\n"
        "assert 'torch' not in sys.modules"
    )
    ran = python("-c", script, folder=world.root, PYTHONIOENCODING="ascii")
    assert ran.returncode == 0, ran.stderr


def test_a_users_attacks_py_is_named_when_it_shadows_ours_and_works_as_a_plugin(audit, world):
    (world.root / "attacks.py").write_text(TOYS.read_text())
    assert f"{world.root / 'attacks.py'} hides" in python("-c", "import cig_audit", folder=world.root).stderr
    assert audit("--attack pgd --subset 1", retriever=f"{world.root / 'attacks.py'}:linear")["attacks"]


def test_the_demo_runs_offline_from_a_built_wheel(tmp_path):
    assert python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert sum(member.file_size for member in wheel.infolist() if "demo/files" in member.filename) <= 20e6
        wheel.extractall(site := tmp_path / "site")
    words = "-m cig_audit demo --composer cig --subset 2 --n 50 --attack-queries 1 --attack-steps 2 --k 5".split()
    ran = python(*words, folder=tmp_path, PYTHONPATH=str(site), HF_HUB_OFFLINE="1")
    assert ran.returncode == 0, ran.stderr
    run = read_run(folder := tmp_path / "runs" / "demo-cig")
    assert run.local["gallery"].startswith(str(site))
    assert not any(row["conditional"] for row in results(folder)["certificates"])
    assert '"pseudo":"pseudo/' in (folder / "report.html").read_text(encoding="utf-8")
