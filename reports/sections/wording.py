"""Names for a reader who has never heard of smoothing: no symbols, and no method's name."""

from dataclasses import dataclass

from reports.numbers import ceiling, in_steps
from reports.statistics.attacks import RetrieverKey, Trial, Win
from reports.statistics.views import View


@dataclass(frozen=True)
class ThreatWords:
    title: str
    attacker: str  # what they do, as a sentence
    untried: str  # for "not tried: …"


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


def threat_words(threat: str) -> ThreatWords:
    return THREATS.get(threat) or ThreatWords(f"The threat “{threat}”", "", threat)


def retriever_name(view: View, retriever: RetrieverKey) -> str:
    """Without its article. A service answers by a vote among a few noisy copies, and so can really be run."""
    options, smoothing = view.run.options, retriever.smoothing
    details = []
    if smoothing is None:
        name = "original retriever" if options.hardened else "plain retriever"
    else:
        name = "hardened" if options.hardened else "smoothed"
        name += " service" if retriever.kind == "served" else " retriever"
        if len(options.sigma) > 1:
            details.append(f"noise {smoothing.sigma:g}")
        if options.has_offsets:
            details.append(f"offset {smoothing.offset}")
    if view.conditional(smoothing):
        details.append("conditional")
    return f"{name} ({', '.join(details)})" if details else name


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def wanted_result(view: View) -> str:
    return "the right result" if view.word == "recall" else "the original top result"


def top(k: int) -> str:
    return "first place" if k == 1 else f"the top {k}"


def change_size(trial: Trial, size: float) -> str:
    """Never rounded down, beyond what float32 adds to a budget."""
    text = ceiling(float(f"{size:.4g}"))
    if trial.norm == "l2":
        return f"{in_steps(text)} on average"
    unit = {"edits": "edit", "planted": "planted picture"}.get(trial.norm, "step")
    return f"1 {unit}" if text == "1" else f"{text} {unit}s"


def win_in_words(win: Win) -> str:
    if win.trial.norm == "none":
        return f"an edit of the picture ({win.attack.description})"
    size = change_size(win.trial, win.size)
    return f"a change of {size}" if win.trial.in_steps else size


def joined(words: list[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
