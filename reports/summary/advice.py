"""What the owner of a retriever should do after this run, and the commands that do it.

Each starts from the run's own settings file, so it is about the very retriever that was audited."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from reports.details.queries import WinEvidence, evidence
from reports.details.tables import first_results_kept
from reports.measures.attacks import PLAIN, Trial, Trials, clean_recall
from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import Share
from reports.measures.views import cut_short, guard_keeps, step_size, views
from reports.records import LOCAL_SETTINGS, Run
from reports.summary.cautions import not_covered
from reports.summary.scorecard import Focus, worth_deploying
from reports.wording import PAGE, THREATS, capital, change_size, joined, threat_words, top, wanted_result

_ADD_THE_TEXT = (None, "sum", "image")  # the composers for which an mlp student can stand
STEP = "A step is the smallest change that a picture file can hold: one level in 255, in any or all of its pixels."

_PLANTED = 3

FOR_AN_UPLOAD = (
    "Keep it out of the gallery until someone has looked at it, and at who supplied it. If it is honest, admit a "
    "rescaled copy."
)
FOR_AN_ITEM = (
    "Look at the picture, and at who supplied it. If it is planted, take it out of the gallery and the index, and "
    "check that seller's other pictures. Screen uploads with `cig-audit scan --new` before they are admitted."
)
FOR_A_CONTRADICTION = (
    "Deploy nothing on these certificates. Check with `cig-audit verify` that the retriever is one fixed function; if "
    "it is, report a bug in cig-audit."
)
_REMEDIES = {
    "text": "Normalise letter case and look-alike characters, and correct spelling, before the text is encoded. No "
    "certificate covers a changed text, and hardening does not help.",
    "everyday": "Show more results, or use a model that is steadier under these edits. Most of them are far larger "
    "than any certified radius.",
}


@dataclass(frozen=True)
class NextStep:
    advice: str
    commands: tuple[str, ...] = ()


def remedy(trial: Trial) -> str:
    """For a finding. Against changed pictures it is the first screen's advice, so that the two cannot differ."""
    if trial.threat == "gallery":
        return against_planting(trial.view.run)
    return _REMEDIES.get(trial.threat) or _against_changed_pictures(Focus(Trials(trial.view))).advice


def against_planting(run: Run) -> str:
    sentences = [
        "Hardening does nothing against planted pictures. Find them with `cig-audit scan`, and screen uploads with "
        "`cig-audit scan --new`. No scan finds a picture that simply looks like the target, so show a page of results: "
        "each planted picture takes only one place."
    ]
    if view := next((view for view in views(run) if view.word == "recall"), None):
        kept = Share.of(view.plain_flags(PAGE - _PLANTED))
        sentences.append(
            f"Under exact search, {kept.in_words()} unchanged queries keep their right result in the top {PAGE} "
            f"whichever {_PLANTED} pictures are planted."
        )
    sentences.append(f"To certify that for changed uploads too, audit with `--k {PAGE} --planted {_PLANTED}`.")
    return " ".join(sentences)


def next_step(focus: Focus) -> NextStep:
    run = focus.view.run
    planted = any(trial.threat == "gallery" and any(trial.wins()) for trial in focus.on_deployed)
    if run.complete and not run.contradictions and not cut_short(run) and (planted or frequent_winners(run)):
        advice = "Look for planted pictures in the gallery. Hardening does nothing against them."
        return NextStep(advice, (_from_settings(run, "scan", "-scan"),))
    return _against_changed_pictures(focus)


def _against_changed_pictures(focus: Focus) -> NextStep:
    run, options = focus.view.run, focus.view.run.options
    if run.contradictions:
        query = f"--query={run.contradictions[0].query}"
        return NextStep(FOR_A_CONTRADICTION, (_command("verify", _folder(run), query, *_naming_its_code(run)),))
    if not run.complete or cut_short(run):
        return NextStep("Finish the audit: it resumes where it stopped.", (_from_settings(run, "run", ""),))
    if run.provenance.student and not options.certify:
        return NextStep("Audit it again, with proofs.", (_from_settings(run, "run", "-proved", "--certify"),))
    if not run.provenance.student and focus.certified != focus.deployed and not focus.on_deployed:
        advice = "Find out whether it breaks: attack it with files that anyone could upload."
        flags = (
            "--no-certify",
            "--attack",
            "pgd",
            "--threat",
            "upload",
            *([] if _has_embeddings(run) else ["--ranks-only"]),
        )
        return NextStep(advice, (_from_settings(run, "run", "-attacked", *flags),))
    if not worth_deploying(focus):
        return _harden(focus)
    if not focus.plain_does_better or focus.certified == focus.deployed:
        return _deploy(focus)
    if not run.provenance.student or guard_keeps(run) is not None or focus.k == 1:
        return _harden(focus)
    advice = (
        "Under our attack the student did worse at every size. Keep today's first result, and let it guard the rest."
    )
    return NextStep(advice, (_from_settings(run, "run", "-guarded", "--k", str(focus.k), "--keep", "1"),))


def _deploy(focus: Focus) -> NextStep:
    view, run, smoothing = focus.view, focus.view.run, focus.smoothing
    assert focus.certified and smoothing
    which = ["--k", str(focus.k)]
    if len(run.options.sigma) > 1:
        which += ["--sigma", str(smoothing.sigma)]
    if len(run.options.offset) > 1:
        which += ["--offset", smoothing.offset]
    if focus.certified == focus.deployed:
        size = ("--steps", "1") if view.covers_uploads else ("--radius", f"{step_size(run):.3g}")
        gate = _command("gate", "NEW_RUN", *which, *size, "--baseline", _folder(run))
        return NextStep("Keep it so: have each new build audited, and compared with this run.", (gate,))
    if run.pipeline(focus.certified.kind).takes_requests:
        serve = _command("serve", _folder(run), *which, *_naming_its_code(run))
        return NextStep("Put the proved service in front of your users.", (serve,))
    advice = "Smoothing proves something here. Audit it as a service that you can run, with the resize covered."
    return NextStep(advice, (_from_settings(run, "run", "-service", "--resize", "linear", "--deployed", "served"),))


def _harden(focus: Focus) -> NextStep:
    run, options = focus.view.run, focus.view.run.options
    if run.provenance.student or run.provenance.guard:
        return NextStep(
            "The proof is not yet worth deploying. Train a student on more photos like your users' (--images), or "
            "show more results."
        )
    guard = "Name its model and `hardened` in a TOML file, and audit with `--guard FILE --keep N`."
    if not _has_embeddings(run) or options.composer == "gme":  # neither has an image tower to learn from
        return NextStep(f"Guard this retriever with a student of your own, from `cig-audit harden`. {guard}")
    harden = _from_settings(run, "harden", "-student", "--student", "mlp")
    if options.composer not in _ADD_THE_TEXT:
        return NextStep(f"Train a small student to guard this composer's results. {guard}", (harden,))
    flags = ["--hardened", f"{_folder(run)}-student"]
    if not options.certify:
        flags.append("--certify")
    if options.has_offsets:
        flags += ["--offset", "none"]
    if run.provenance.pixels != "float":
        flags += ["--pixels", "float"]
    if focus.deployed.smoothing:
        flags += ["--deployed", "served"]
    advice = "Train a small student whose results can be proved, and audit that. --images adds photos like your users'."
    return NextStep(advice, (harden, _from_settings(run, "run", "-hardened", *flags)))


def _has_embeddings(run: Run) -> bool:
    """Of a service that returns only ranks, no mean can be taken."""
    return guard_keeps(run) is not None or any(each.certifies == "mean" for each in run.provenance.method_properties)


def _naming_its_code(run: Run) -> list[str]:
    """A stored run's code runs, and its addresses are called, only if the user names them again."""
    flags = []
    for name in ("retriever", "service", "denoiser", "guard"):
        place = run.local.get(name) or run.settings.get(name)
        if place and not str(place).startswith("diffusers:"):
            flags += [f"--{name}", _as_seen_from_the_command(run, place if isinstance(place, str) else "SERVICE.toml")]
    return flags


def _as_seen_from_the_command(run: Run, place: str) -> str:
    """Only the name is given of a file outside the command's folder, so that the page tells nothing of the disk."""
    path, own = PurePath(place), PurePath(_folder(run))
    if run.folder and (folder := run.folder.resolve()).parts[-len(own.parts) :] == own.parts:
        here = folder.parents[len(own.parts) - 1]
        if path.is_relative_to(here):
            return path.relative_to(here).as_posix()
    return path.name if path.is_absolute() else place


def _folder(run: Run) -> str:
    folder = run.provenance.folder or run.name
    return f"./{folder}" if folder.startswith("-") else folder


def _settings_file(run: Run) -> str:
    """A run may have been passed on without it, since it holds its author's paths."""
    if run.folder and not run.local:
        return "YOUR_SETTINGS.toml"
    return f"{_folder(run)}/{LOCAL_SETTINGS}"


def _from_settings(run: Run, name: str, ending: str, *flags: str) -> str:
    """Its results go beside the run's own, in a folder with this ending."""
    return _command(name, _settings_file(run), *flags, "--out", _folder(run) + ending)


def _command(*words: str) -> str:
    return shlex.join(["cig-audit", *words])


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    commands: tuple[str, ...] = ()


def answers(focus: Focus) -> list[Answer]:
    step = next_step(focus)
    found = [
        Answer("What is deployed?", " ".join(_what_is_deployed(focus))),
        Answer("What does the guard cost?", " ".join(_of_the_guard(focus))),
        Answer("What else broke it?", " ".join(_other_losses(focus))),
        Answer("What is not covered?", " ".join(_not_covered(focus))),
        Answer("What next?", step.advice, step.commands),
    ]
    return [answer for answer in found if answer.text]


def example(focus: Focus) -> WinEvidence | None:
    """A win that beat a proof, or else the smallest of the chart's attack, on what is deployed if that broke."""
    charted = [focus.attacked.get(retriever) for retriever in (focus.deployed, PLAIN, focus.certified) if retriever]
    every = [win for trial in focus.trials.select(k=focus.k, goal=None) for win in trial.wins() if win.attack.picture]
    choices = [[win for win in every if win.attack.contradicts]]
    choices += [[win for win in every if win.trial is trial] for trial in (focus.loss, *charted)]
    wins = next(filter(None, choices), every)
    return evidence(min(wins, key=lambda win: win.size)) if wins else None


def _what_is_deployed(focus: Focus) -> Iterator[str]:
    view, run = focus.view, focus.view.run
    yield f"{capital(run.deployed.words)}, over {run.provenance.gallery_size:,} items."
    yield f"The model is {run.provenance.retriever}."
    if run.provenance.guard:
        yield f"The guard's is {run.provenance.guard}."
    if view.word != "recall":
        yield f"These queries name no right result, so the figures give agreement with {wanted_result(view)}."
    if view.word == "recall" or focus.deployed != PLAIN:
        clean = clean_recall(view, focus.deployed, focus.k)
        yield f"With no attacker, {wanted_result(view)} is in {top(focus.k)} for {clean.in_words()} queries."
    if focus.certified and focus.certified != focus.deployed:
        yield f"The proof is about {run.pipeline(focus.certified.kind).words}, which is not deployed."
    if run.provenance.weights == "demo":
        yield "The demo model is small, and says nothing about published models."


def _of_the_guard(focus: Focus) -> Iterator[str]:
    view, keeps, k = focus.view, guard_keeps(focus.view.run), focus.k
    if keeps is None or focus.smoothing is None:
        return
    if keeps:
        first = "first result" if keeps == 1 else f"first {keeps} results"
        kept = first_results_kept(view, focus.smoothing, k, keeps)
        yield f"Honest users get the same {first} as before for {kept.in_words()} queries."
    guarded, plain = view.served_recall(focus.smoothing, k), clean_recall(view, PLAIN, k)
    yield f"{capital(wanted_result(view))} is in {top(k)} for {guarded} with the guard, and {plain} without."


def _other_losses(focus: Focus) -> Iterator[str]:
    """What the verdict leaves out: a smaller change at another K or on a weak query, and the other threats."""
    loss, broken = focus.loss, [trial for trial in focus.on_deployed if any(trial.wins())]
    if loss and loss.in_steps:
        alike = (each for each in broken if (each.threat, each.norm, each.goal) == (loss.threat, loss.norm, loss.goal))
        smallest = min((win for trial in alike for win in trial.wins()), key=lambda win: (win.size, -win.attack.k))
        if smallest.size < loss.telling_size():
            yield f"As little as {change_size(loss, smallest.size)}, in {top(smallest.attack.k)}."
    others = dict.fromkeys(
        threat_words(trial.threat).changes for trial in broken if loss and trial.threat != loss.threat
    )
    if others:
        yield capital(f"{joined(list(others))}.")


def _not_covered(focus: Focus) -> Iterator[str]:
    run = focus.view.run
    yield from not_covered(run, focus.certified and run.pipeline(focus.certified.kind))
    tried = {trial.threat for trial in focus.on_deployed if trial.ran}
    if untried := [words.changes for name, words in THREATS.items() if name not in tried and name != "pixels"]:
        yield f"We did not try {joined(untried, 'or')} on what is deployed."
