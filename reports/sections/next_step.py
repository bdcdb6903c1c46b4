"""What the owner of a retriever should do after this run, and the command that does it."""

import shlex
from dataclasses import dataclass

from reports.records import Run
from reports.sections.provenance import applied_settings
from reports.sections.same_size import SameSize
from reports.statistics.attacks import Trials, certified_by
from reports.statistics.views import View, step_size

_OF_THE_RETRIEVER = (
    "model pretrained retriever image-size composer text-weight inversion inversion-weights gallery index ids"
)
_OF_THE_QUERIES = "queries dataset data-root split"
_LEFT_UNSAID = {"text-weight": "1.0", "inversion": "lincir", "split": "val"}  # the defaults


@dataclass(frozen=True)
class NextStep:
    advice: str
    command: str = ""


def next_step(view: View, trials: Trials) -> NextStep:
    run, options, k = view.run, view.run.options, max(view.ks)
    name = shlex.quote(run.name)
    if run.contradictions:
        query = shlex.quote(run.contradictions[0].query)
        advice = "Deploy nothing on these proofs. Check that the retriever still answers as it did in the audit."
        return NextStep(advice, f"cig-audit verify {name} --query {query}")
    if not run.complete:
        return NextStep("Finish the audit: run the same command again, and it resumes where it stopped.")
    if options.hardened and not options.certify:
        return NextStep("Audit the hardened retriever again, with proofs.", _audit(run, "hardened", "--out proved"))
    if options.deployed == "plain" and not options.hardened and not trials.select(goal=None):
        advice = "Find out whether it breaks: attack it with files that anyone could upload."
        return NextStep(advice, _audit(run, "", "--no-certify --threat upload --out attacked"))
    if not _proves_something(view) or (not options.hardened and SameSize(view, trials).buys_nothing()):
        return _harden(run)
    smoothing = view.smoothings[0]
    if certified_by(view, view.method, smoothing).kind == "served" and options.deployed != "served":
        return NextStep("Put the proved service in front of your users.", f"cig-audit serve {name} --k {k}")
    if options.deployed == "plain":
        advice = "Smoothing proves something here. Audit it as a service that you can run, with the resize covered."
        return NextStep(
            advice, _audit(run, "", f"--sigma {smoothing.sigma:g} --resize linear --deployed served --out service")
        )
    size = "--steps 1" if view.covers_uploads else f"--radius {step_size(run):.3g}"
    sigma = f" --sigma {smoothing.sigma:g}" if len(options.sigma) > 1 else ""
    advice = "Keep it so: have each new build audited, and compared with this run."
    return NextStep(advice, f"cig-audit gate NEW_RUN --k {k}{sigma} {size} --baseline {name}")


def _proves_something(view: View) -> bool:
    """More queries at one step than ignoring the picture gets right, and for a stock model at least half."""
    k = max(view.ks)
    proved = view.proved_at(view.smoothings[0], k, view.method, 1) if view.methods else None
    text_only = view.text_only_recall(k)
    if proved is None or proved.count <= (text_only.count if text_only else 0):
        return False
    return bool(view.run.options.hardened) or 2 * proved.count >= proved.total


def _harden(run: Run) -> NextStep:
    provenance = run.provenance
    if all(provenance.method(method).certifies != "mean" for method in provenance.methods):
        advice = "A service that returns only ranks cannot be hardened from outside. Harden the model behind it."
        return NextStep(advice, "cig-audit harden --model ITS_MODEL --gallery GALLERY --images PHOTOS --out student")
    command = f"cig-audit harden {_flags(run, _OF_THE_RETRIEVER)} --images PHOTOS"
    if run.options.hardened:
        advice = (
            "The proof is not yet worth deploying. Train for longer, on more photos like your users', and audit again."
        )
        return NextStep(advice, f"{command} --minutes 120 --out student-2")
    advice = (
        "Harden it, so that it works under the noise that a proof needs. That takes a folder of unlabelled photos like "
        "your users'. Then audit again with --hardened student."
    )
    return NextStep(advice, f"{command} --out student")


def _audit(run: Run, further: str, ending: str) -> str:
    return f"cig-audit run {_flags(run, f'{_OF_THE_RETRIEVER} {_OF_THE_QUERIES} {further}')} {ending}"


def _flags(run: Run, names: str) -> str:
    """Files go by their names alone, so that the page tells nothing of the author's disk."""
    applied = applied_settings(run)
    given = [name for name in names.split() if name in applied and applied[name] != _LEFT_UNSAID.get(name)]
    return " ".join(f"--{name} {shlex.quote(applied[name])}" for name in given)
