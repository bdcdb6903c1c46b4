"""Names for a reader who has never heard of smoothing: no symbols, and no method's name."""

from collections import Counter
from dataclasses import dataclass

from reports.measures.attacks import PLAIN, RetrieverKey, Trial, Win
from reports.measures.numbers import ceiling, in_steps
from reports.measures.views import SmoothingKey, View


@dataclass(frozen=True)
class ThreatWords:
    title: str
    attacker: str  # what they do, as a sentence
    changes: str  # a plural noun


THREATS = {
    "upload": ThreatWords(
        "A changed upload",
        "The attacker changes the picture's file by whole steps and uploads it. Anyone could send these files.",
        "changed files",
    ),
    "pixels": ThreatWords(
        "Changed pixels inside the model",
        "The attacker changes the picture after it is resized, by any fraction of a step. Proofs are tested this way.",
        "changes after the resize",
    ),
    "everyday": ThreatWords(
        "Everyday changes",
        "Nobody attacks: the picture is saved again, rescaled, cropped, turned, blurred or brightened.",
        "everyday edits",
    ),
    "text": ThreatWords(
        "A changed text",
        "The attacker makes a few edits to the query's text: typing slips, case, look-alike letters or an added word.",
        "changed texts",
    ),
    "gallery": ThreatWords(
        "Planted pictures",
        "The attacker adds pictures to the gallery, to push the right results out or to be shown for many queries.",
        "planted pictures",
    ),
}


PAGE = 10  # results
GOALS = {"promote": "promoting an item", "live-offset": "offset recomputed", "hub": "one picture for all queries"}


def threat_words(threat: str) -> ThreatWords:
    return THREATS.get(threat) or ThreatWords(f"The threat “{threat}”", "", f"“{threat}” attacks")


def protection(view: View, retriever: RetrieverKey) -> str:
    """What was done to the plain retriever to make this one."""
    pipeline = view.run.pipeline(retriever.kind)
    if retriever == PLAIN:
        return "plain"
    if pipeline.keeps is not None:
        return "guarded"
    if view.run.options.hardened:
        return "hardened"
    return "smoothed" if pipeline.sampled else pipeline.kind


def variant_of(view: View, smoothing: SmoothingKey | None) -> str:
    """Tells one noise and offset from the run's others, in brackets that follow a name."""
    options, details = view.run.options, []
    if smoothing and len(options.sigma) > 1:
        details.append(f"noise {smoothing.sigma:g}")
    if smoothing and options.has_offsets:
        details.append(f"offset {smoothing.offset}")
    if view.conditional(smoothing):
        details.append("conditional")
    return f" ({', '.join(details)})" if details else ""


def retriever_name(view: View, retriever: RetrieverKey) -> str:
    """Without its article. A service is one that `serve` can run."""
    noun = "service" if retriever != PLAIN and view.run.pipeline(retriever.kind).takes_requests else "retriever"
    return f"{protection(view, retriever)} {noun}{variant_of(view, retriever.smoothing)}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def wanted_result(view: View) -> str:
    if view.word == "recall":
        return "the right result"
    if view.run.provenance.unlabelled_target == "own":
        return "each retriever's own first result"
    return "the plain retriever's first result"


def measure(view: View) -> str:
    """For an axis."""
    if view.word == "recall":
        return "Recall"
    return "Own first result kept" if view.run.provenance.unlabelled_target == "own" else "Agreement with plain"


def top(k: int) -> str:
    return "first place" if k == 1 else f"the top {k}"


def change_size(trial: Trial, size: float) -> str:
    """Never rounded down, beyond what float32 adds to a budget."""
    text = ceiling(float(f"{size:.4g}"))
    if trial.norm == "l2":
        return f"{in_steps(text)} on average"
    unit = {"edits": "edit", "planted": "planted picture"}.get(trial.norm, "step")
    return f"1 {unit}" if text == "1" else f"{text} {unit}s"


def doubts(trial: Trial, size: float) -> str:
    """Follows a share of queries left standing, which counts these as lost."""
    counts = Counter(trial.standings(size).values())
    return "".join(f"; {counts[each]:,} {each}" for each in ("unconfirmed", "not tried") if counts[each])


def win_in_words(win: Win) -> str:
    if win.trial.norm == "none":
        return f"an edit of the picture ({win.attack.description})"
    size = change_size(win.trial, win.size)
    return f"a change of {size}" if win.trial.in_steps else size


def joined(words: list[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
