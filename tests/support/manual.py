"""Follows a page of the manual, with the demo model and a few of its pictures standing in for every other."""

import csv
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path
from unittest.mock import patch

import tomli_w

from cig_audit.settings import plans
from cig_audit.settings.reading import refuse_idle
from cig_core.demo import FILES
from tests.support.world import ROOT

_NOT_OURS = ("pip ", "python3 -m venv", "make ", "git ")
_SMALLER = {  # by command: flags that win over the page's
    "run": "--n 64 --serve-samples 4 --attack-steps 2 --attack-draws 1 --attack-upload-steps 64 --subset 3",
    "demo": "--n 64 --subset 2 --serve-samples 4 --attack-steps 1 --attack-draws 1",
    "harden": "--steps 3",
    "try": "--model demo",
}
_MAY_FAIL = ("gate", "scan")  # what they find depends on the model


def lay_out_examples(folder, settings_files):
    """examples/, as the manual has its reader make it."""
    with (FILES / "queries.csv").open() as file:
        queries = list(csv.DictReader(file))[:5]
    names = {name for query in queries for name in (query["reference"], query["target"])}
    pictures = sorted((FILES / "gallery").iterdir())
    pictures = {*pictures[::12], *(each for each in pictures if {each.name, each.stem} & names)}
    examples = folder / "examples"
    for gallery in ("grocery/dataset/iconic-images-and-descriptions", "photos/gallery", "shoes/gallery"):
        _copy(pictures, examples / gallery)
    for others in ("grocery/dataset/train", "photos/train", "shoes/train", "../PICTURES"):
        _copy(sorted((FILES / "gallery").iterdir())[5::9], examples / others)
    for name in ("grocery", "photos", "shoes"):
        for table, rows in (("queries.csv", queries[:3]), ("tuning.csv", queries[3:])):
            with (examples / name / table).open("w", newline="") as file:
                writer = csv.DictWriter(file, queries[0])
                writer.writeheader()
                writer.writerows(rows)
    for path in settings_files:
        (examples / path.name).write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | {"model": "demo"}))
    for script in (ROOT / "examples").glob("*.py"):
        shutil.copy(script, examples)


def _copy(pictures, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for picture in pictures:
        shutil.copy(picture, folder)


def follow(page, cli, monkeypatch):
    """Runs its sh and python blocks in the current folder. Gives each of our commands, with how it ended."""
    monkeypatch.setattr("cig_audit.serve.http.listening.listen", lambda server, reserved, has_token: None)
    monkeypatch.setattr("cig_audit.harden.recipe.MLP_STEPS", 20)  # of `try`, which has no flag for it
    ran, names = [], {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
            continue
        for line in re.sub(r"\\\n\s*", "", block).replace(" && cd ", "\ncd ").splitlines():
            words = shlex.split(line, comments=True)
            if not words or line.startswith(_NOT_OURS) or "$CLONE" in line:
                continue
            if words[0] == "cd":
                monkeypatch.chdir(words[1])
            elif words[0] == "cig-audit":
                ran.append((line, _our_command(words[1:], cli)))
            else:
                subprocess.run(line, shell=True, check=True)
    return ran


def _our_command(words, cli):
    words = [_an_attacked_picture(word) if "/attacked/" in word else word for word in words]
    smaller = _SMALLER.get(words[0], "").split()
    if words[0] == "demo" and "--n" in words:  # a script may ask for the rows at this n
        smaller = smaller[2:]
    if "gallery" in words:  # the demo model is robust, so a planted picture needs more places to win one
        smaller += ["--k", "10"]
    ours = {word[2:].replace("-", "_") for word in smaller if word.startswith("--") and word not in words}
    with patch.object(plans, "refuse_idle", lambda asked, *runs: refuse_idle(set(asked) - ours, *runs)):
        ended = cli([*words, *smaller, *(["--port", "0"] if words[0] == "serve" else [])])
    assert ended.code in ((0, 1) if words[0] in _MAY_FAIL else (0,)), f"{shlex.join(words)}\n{ended.err}{ended.out}"
    return ended


def _an_attacked_picture(path):
    return str(min(Path(path).parent.glob("*.png")))
