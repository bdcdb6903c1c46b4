"""Each sentence that draws a conclusion, read back and counted again from the records of generated runs."""

import re
from collections import Counter
from itertools import product
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from reports.part import parts
from tests.reports import stories
from tests.support.handmade import METHODS, STEP, attack, result, run_of, upload

KS = (1, 5)
OUTCOMES = {
    "held": {},
    "already": {"outcome": "already"},
    "likely": {"likely_size": 2},
    "not-run": {"outcome": "not-run", "largest_budget": 0},
    "no budget": {"largest_budget": 0},
    "blind": {"outcome": "no-gradient", "bad_gradient": True},
}
WORDS = {"text": "changed texts", "upload": "changed files"}


def attack_of(threat, retriever, k, how, weakest):
    """`how` is the size that won, or else names an outcome."""
    fields, size = OUTCOMES.get(how, {}) | {"k": k, "weakest": weakest}, None if how in OUTCOMES else how
    if threat == "upload":
        return upload(retriever, size, **fields)
    edits = {"threat": "text", "norm": "edits", "edits": size and 1}
    return attack(retriever, size, **edits | fields)


def run_from(random):
    kind = random.choice(["attack only", "voted", *stories.KINDS])
    victims = ["plain"] if kind == "attack only" else ["plain", "served"]
    threats = random.choice([[], ["text"], ["upload"], ["upload"], ["upload", "text"], ["upload", "text"]])
    # Few kinds of outcome in a run, so that runs in which nothing broke are common too.
    possible = ["held", "held", *random.sample([1, 2, 5, 16, *OUTCOMES], random.randint(1, 3))]
    results = []
    for i in range(random.randint(1, 4)):
        role = random.choices(["drawn", "weakest", "left out", "out of time"], [12, 2, 2, 1])[0]
        cases = product(threats if role in ("drawn", "weakest") else (), victims, KS)
        attacks = [attack_of(*case, random.choice(possible), role == "weakest") for case in cases]
        fields = {"attacks": attacks, "attacked": role in ("drawn", "out of time"), "hits": random.choice([0, 8, 8])}
        fields |= {"text_rank": random.choice([1, 3, 9, 9, 9]), "methods": METHODS[2:] if victims[1:] else ()}
        fields["excluded"] = random.choice([(), (), ("its reference",)])
        results.append(result(f"q{i}", random.choice([0, 1, 1.5, 3, 3]) * STEP, ks=KS, covered=True, **fields))
    flags = {"k": KS, "threat": threats or ["pixels"], "attack": "pgd" if threats else "none"}
    flags |= {"deployed": random.choice(victims), "provenance": {"untried": random.choice([0, 0, 0, 7])}}
    if kind == "attack only":
        flags["provenance"]["draws_noise"] = False
        return run_of(results, certify=False, **flags)
    flags["provenance"]["methods"] = ["served"]
    run = run_of(results, hardened="student", **flags)
    return run if kind == "voted" else stories.of_kind(run, kind)


RUNS = st.integers().map(lambda seed: run_from(Random(seed)))
generated = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def attacks_on(run, retriever, **fields):
    found = (each for result in run.results for each in result.attacks if each.retriever == retriever)
    return [each for each in found if all(getattr(each, name) == value for name, value in fields.items())]


def tried(each):
    return each.outcome == "broken" or (each.outcome == "held" and each.largest_budget > 0)


def proved(run, k, steps):
    return sum(row.k == k and row.upload_steps > steps for result in run.results for row in result.certificates)


def by_text(run, k):
    return sum(result.rankings[0].text_only_rank <= k for result in run.results)


def k_of(verdict):
    return {"first place": 1, "the top 5": 5}[
        re.fullmatch(r"Does the right result stay in (.*)\?", verdict.question)[1]
    ]


def left_untried(run):
    """The drawn queries on which some attack on what is deployed was not carried out."""
    deployed = attacks_on(run, run.options.deployed)
    cases = {(each.threat, each.k) for each in deployed}
    done = Counter(each.query for each in deployed if tried(each) or each.outcome == "already")
    return [each.query.id for each in run.results if each.query.attacked and done[each.query.id] < len(cases)]


def check_attacks(run, said, k, answers):
    deployed = attacks_on(run, run.options.deployed)
    wins = [each for each in deployed if each.outcome == "broken"]
    doubts = [each for each in deployed if each.likely_size]
    assert bool(re.search(r"(?<!No attack) broke the deployed", said)) == bool(wins)
    if wins:
        size = re.search(r"A change of (\d+) steps? broke", said)
        threat = "upload" if size else "text"
        assert size or "Changed texts broke" in said
        lost = [
            each for each in wins if (each.threat, each.k) == (threat, k) and (not size or each.steps <= int(size[1]))
        ]
        right = [each for each in deployed if (each.threat, each.k, each.weakest) == (threat, k, False) and tried(each)]
        count = sum(not each.weakest for each in lost)
        assert lost
        assert (f"for {count} of {len(right)} attacked queries" if count else "attacked for being weak") in said
        others = {WORDS[each.threat] for each in wins} - {WORDS[threat]}
        rest = answers.get("What else broke it?", "")
        assert {words for words in WORDS.values() if words in rest.lower()} == others
        least = min(each.steps or 99 for each in wins)
        assert (f"As little as {least} step" in rest) == bool(size and least < int(size[1]))
    elif doubts:
        count = int(re.search(r"seemed to break .* for (\d+) quer.*unconfirmed", said)[1])
        assert count in Counter(each.threat for each in doubts if each.k == k).values()
    elif not any(tried(each) and not each.weakest for each in deployed):
        assert "was not put to the test" in said
    elif untried := left_untried(run):
        assert f"some were not tried, on {len(untried)} quer" in said
    else:
        assert "though a stronger one might" in said


def check_proof(run, said, k):
    if not run.options.certify:
        assert "Nothing was proved" in said
        assert "safe" not in said
        return
    claim = f"proved safe against 1 step for {proved(run, k, 1)} of {len(run.results)} queries"
    assert f"{claim}; the text alone gets {by_text(run, k)}." in said
    assert ("Nothing is proved for it as it is." in said) == (run.options.deployed == "plain")


def check_tone(run, tone, k):
    deployed = attacks_on(run, run.options.deployed)
    if tone == "good":
        assert run.options.deployed == "served"
        assert proved(run, k, 1) > by_text(run, k)
        assert not run.provenance.untried and not left_untried(run)
        assert deployed or run.options.attack == "none"
        assert not any(each.likely_size or (each.threat, each.outcome) == ("text", "broken") for each in deployed)
    if run.options.deployed == "plain":
        assert (tone == "bad") == any(each.outcome == "broken" for each in deployed)


def check_answers(run, answers, k):
    hits = sum(result.rankings[1].served[0].hits > 0 for result in run.results)
    clean = len(run.results) if run.options.deployed == "plain" else hits
    assert f"for {clean} of {len(run.results)} queries" in answers["What is deployed?"]
    for threat, words in WORDS.items():
        ran = any(
            tried(each) or each.outcome in ("already", "no-gradient")
            for each in attacks_on(run, run.options.deployed, threat=threat)
        )
        assert (words in answers["What is not covered?"].partition("We did not try")[2]) == (not ran)
    excluding = sum(bool(each.query.excluded) for each in run.results) if run.options.certify else 0
    assert re.findall(r"left out of (\d+) quer", answers["What is not covered?"]) == [str(excluding)][:excluding]
    assert ("What does the guard cost?" in answers) == (run.pipeline("served").keeps is not None)
    if run.pipeline("served").keeps:
        assert f"as before for {hits} of {len(run.results)} queries" in answers["What does the guard cost?"]
    if "Put the proved service" in answers["What next?"] or "Keep it so" in answers["What next?"]:
        assert proved(run, k, 1) > by_text(run, k)
    kept = [[standing_at(run, each, k, steps) for each in ("plain", "served")] for steps in (1, 2, 4, 8, 16)]
    worse = all(plain > served for plain, served in kept)
    own = attacks_on(run, "served", k=k, threat="upload", weakest=False)
    all_ran = sum(tried(each) or each.outcome == "already" for each in own) == sum(
        r.query.attacked for r in run.results
    )
    assert not (worse and all_ran and "Put the proved service" in answers["What next?"])
    assert worse or "did worse" not in answers["What next?"]


@generated
@given(RUNS)
def test_every_sentence_follows_from_the_records(run):
    (part,) = parts(run)
    said, k = f"{part.verdict.headline} {part.verdict.detail}", k_of(part.verdict)
    answers = {answer.question: answer.text for answer in part.answers}
    check_attacks(run, said, k, answers)
    check_proof(run, said, k)
    check_tone(run, part.verdict.tone, k)
    check_answers(run, answers, k)
    assert part.sheets[0].k == k
    if run.options.deployed == "served":
        assert sum(row.status == "proved" for row in part.sheets[0].rows) == proved(run, k, 1)
    if part.example:
        assert (part.example.attack.outcome, part.example.attack.k) == ("broken", k)


def standing_at(run, retriever, k, steps):
    uploads = attacks_on(run, retriever, k=k, threat="upload", weakest=False)
    return sum(tried(each) and min(each.steps or 99, each.likely_size or 99) > steps for each in uploads)


@generated
@given(RUNS)
def test_the_chart_and_the_tables_count_the_same_records(run):
    (part,) = parts(run)
    k, table, drawn = k_of(part.verdict), part.tables["same-size"], sum(each.query.attacked for each in run.results)
    points = part.charts["summary"].points() if "summary" in part.charts else []
    curves = {(point["series"].split(" (")[0], point["x"]): point["y"] for point in points}
    for name, _, *cells in table.rows:
        for column, cell in zip(table.columns[2:], cells, strict=True):
            steps = float(column.split()[0])
            if name.endswith("proved"):
                count, total = proved(run, k, steps), len(run.results)
            elif name.endswith("attacked") and cell != "not tried":
                count, total = standing_at(run, "plain" if "plain" in name.lower() else "served", k, steps), drawn
            else:
                continue
            assert re.search(rf"\({count} of {total}[;)]", cell)
            assert curves[name, steps] == count / total
    for section in part.threats:
        records = [each for result in run.results for each in result.attacks if each.threat == section.threat]
        if section.status.value == "Held":
            assert not run.provenance.untried
            assert all(each.outcome != "broken" and not each.likely_size for each in records)
            assert all(tried(each) or each.outcome == "already" for each in records if not each.weakest)
    for row in (row for row in part.sheets[0].rows if row.status == "held"):
        own = attacks_on(run, run.options.deployed, k=k, query=f"q{row.index}")
        assert own
        assert all(each.outcome == "held" and tried(each) and not each.likely_size for each in own)
