"""Names for a reader who has never heard of smoothing: the words of the manual, and no method's name."""

from dataclasses import dataclass

from reports.measures.attacks import Trial, Win
from reports.measures.corruptions import Corruptions
from reports.measures.numbers import ceiling, counted, in_steps
from reports.measures.views import PLAIN, RetrieverKey, View
from reports.records import Run


@dataclass(frozen=True)
class ThreatWords:
    title: str
    attacker: str  # what they do, as a sentence
    changes: str  # a plural noun
    harmed: str = "Whoever relies on the answer to one query, such as a moderator or a filter for copies."


THREATS = {
    "upload": ThreatWords(
        "A changed upload",
        "The attacker changes the picture's file by whole steps and uploads it. Anyone could send these files.",
        "changed files",
    ),
    "pixels": ThreatWords(
        "Changed pixels inside the model",
        "The attacker changes the picture after it is resized, by any fraction of a step.",
        "changes to the model's input",
    ),
    "everyday": ThreatWords(
        "Everyday changes",
        "Nobody attacks: the picture meets a common corruption, or the text is mistyped or put in other words.",
        "everyday edits",
        "Honest users, with no attacker at all.",
    ),
    "text": ThreatWords(
        "A changed text",
        "The attacker makes a few edits to the query's text: typing slips, case, look-alike letters or an added word.",
        "changed texts",
        "Users who mistype, and whoever relies on the answer to one query.",
    ),
    "gallery": ThreatWords(
        "Planted pictures",
        "The attacker adds pictures to the gallery, to push the right results out or to be shown for many queries.",
        "planted pictures",
        "Everyone who searches, and the sellers whose items are displaced.",
    ),
}


PAGE = 10  # results
GOALS = {"promote": "promoting an item", "live-offset": "offset recomputed", "hub": "one picture for all queries"}


def threat_words(threat: str) -> ThreatWords:
    return THREATS.get(threat) or ThreatWords(f"The threat “{threat}”", "", f"“{threat}” attacks")


def ignores_picture(run: Run) -> bool:
    """Whether the run's student ranks without the picture. Nothing can break that, and it defends nothing."""
    return bool(run.provenance.student and run.provenance.student.ignores_picture)


def retriever_name(view: View, retriever: RetrieverKey) -> str:
    """Without its article. Brackets tell it from the run's other defended retrievers."""
    run, smoothing = view.run, retriever.smoothing
    details = []
    if smoothing and retriever.kind != view.run.pipeline_of(view.method).name:
        details.append(run.pipeline(retriever.kind).kind)
    if smoothing and len(run.options.sigma) > 1:
        details.append(f"noise {smoothing.sigma:g}")
    if smoothing and run.options.has_offsets:
        details.append(f"offset {smoothing.offset}")
    if view.conditional(smoothing):
        details.append("conditional")
    name = "plain" if retriever == PLAIN else "student's" if ignores_picture(run) else "defended"
    return f"{name} retriever ({', '.join(details)})" if details else f"{name} retriever"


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


def steps_of(size: float) -> str:
    """Never rounded down, beyond what float32 adds to a budget."""
    return in_steps(ceiling(float(f"{size:.4g}")))


def change_size(trial: Trial, size: float) -> str:
    if trial.in_steps:
        return f"{steps_of(size)} on average" if trial.norm == "l2" else steps_of(size)
    return counted(round(size), "edit" if trial.norm == "edits" else "planted picture")


def win_in_words(win: Win) -> str:
    if win.trial.norm == "none":
        return f"an everyday change ({win.attack.description})"
    size = change_size(win.trial, win.size)
    return f"a change of {size}" if win.trial.in_steps else size


def deed(trial: Trial) -> str:
    """What a win did, to follow its cause."""
    view = trial.view
    deeds = {"promote": f"put “{view.run.options.promote}” into", "hub": "came into"}
    effect = deeds.get(trial.goal, f"pushed the {'right' if view.word == 'recall' else 'wanted'} result out of")
    return f"{effect} {top(trial.k)} of the {retriever_name(view, trial.retriever)}"


def loss_in_words(trial: Trial) -> str:
    """All that an attack won, with the most that it took."""
    wins, lost = list(trial.wins()), trial.lost()
    if trial.norm == "none":
        table = Corruptions(trial)
        clean, mean, worst = (row.recall.share for row in (table.clean, table.mean, table.worst))
        return (
            f"Under everyday changes, the {retriever_name(trial.view, trial.retriever)} keeps {mean} of "
            f"{counted(clean.total, 'query', 'queries')} right in {top(trial.k)} on average, and {worst} in each "
            f"query's worst case, against {clean} with no change."
        )
    if trial.goal == "hub":
        cause, queries = "One planted picture", "queries that it was not made for"
    else:
        budget = change_size(trial, trial.budget_of(max(win.size for win in wins)))
        cause, queries = f"An attack of at most {budget}", "attacked queries"
    if not lost.count:
        others = counted(len(wins), "query", "queries")
        return f"{cause} {deed(trial)} for none of the random sample, but for {others} outside it."
    return f"{cause} {deed(trial)} for {lost.in_words()} {queries}."


def joined(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)
