"""Each sentence that draws a conclusion, read back and counted again from the records of generated runs."""

import re
from collections import Counter
from itertools import product
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from reports.details.queries import example, sheets
from reports.part import parts
from reports.summary.cautions import not_covered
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
    """Smoothing certifies an open ball, and a bound a closed one."""
    rows = (row for result in run.results for row in result.certificates if row.k == k)
    return sum(row.upload_steps > steps if row.sigma else row.upload_steps >= steps for row in rows)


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


def check_attacks(part, said, k):
    run = part.view.run
    deployed = attacks_on(run, run.options.deployed)
    wins = [each for each in deployed if each.outcome == "broken"]
    doubts = [each for each in deployed if each.likely_size]
    name = "plain" if run.options.deployed == "plain" else "defended"
    tabled = re.search(rf"attack of (\d+) steps? leaves the {name} .* for (\d+) of (\d+)\b.* down from (\d+)\.", said)
    other = re.search(rf"attack of at most (\d+) (step|edit)s? pushed the right result out of .* the {name} ", said)
    assert bool(tabled or other) == bool(wins)
    if tabled:
        steps, left, total, before = map(int, tabled.groups())
        assert (left, total) == standing_at(run, run.options.deployed, k, steps)
        own = attacks_on(run, run.options.deployed, k=k, threat="upload", weakest=False)
        assert left < before == sum(map(tried, own))
        assert (
            f"{left} of {total}" in part.tables["scorecard"].records()[name == "defended"][heading(steps, "attacked")]
        )
    elif other:
        threat = {"step": "upload", "edit": "text"}[other[2]]
        lost = [each for each in wins if (each.threat, each.k) == (threat, k)]
        right = [each for each in deployed if (each.threat, each.k, each.weakest) == (threat, k, False) and tried(each)]
        count = sum(not each.weakest for each in lost)
        assert int(other[1]) == max(each.steps or each.edits for each in lost)
        assert (f"for {count} of {len(right)}" if count else f"but for {len(lost)} quer") in said
    elif doubts:
        count = int(re.search(r"seemed to break .* for (\d+) quer.*unconfirmed", said)[1])
        assert count in Counter(each.threat for each in doubts if each.k == k).values()
    elif not any(tried(each) and not each.weakest for each in deployed):
        assert "was not put to the test" in said
    elif left_untried(run) or run.provenance.untried:
        assert "not every attack was tried on every query" in said
    else:
        assert "though a stronger one might" in said
    by_text = any(each.threat == "text" for each in wins) and not (other and other[2] == "edit")
    assert ("changed texts" in part.card.other_losses) == by_text


def heading(steps, measure):
    return f"{steps} step{'s' * (steps > 1)}, {measure}"


def check_certificates(run, said, k):
    if not run.options.certify:
        assert "Nothing is certified" in said
        return
    total = len(run.results)
    size, count = re.search(rf"certified against ([\d.]+) steps? for (\d+) of {total}\b", said).groups()
    assert int(count) == proved(run, k, float(size))
    assert float(size) == 1 or (float(size) < 1 and proved(run, k, 1) == 0)  # less only where one step has none
    assert f"the text alone gets {by_text(run, k)} of {total}" in said


@generated
@given(RUNS)
def test_every_sentence_follows_from_the_records(run):
    (part,) = parts(run)
    said, k = f"{part.verdict.headline} {part.verdict.detail}", k_of(part.verdict)
    check_attacks(part, said, k)
    check_certificates(run, said, k)
    assert (part.verdict.tone == "bad") == (
        (run.options.deployed == "plain" and "pushed" in said) or "leaves the plain" in said
    )
    assert part.verdict.tone != "good" and not part.advice.text.startswith("Serve")  # four queries are too few
    excluding = sum(bool(each.query.excluded) for each in run.results)
    limits = " ".join(not_covered(run, run.pipeline("served")))
    assert re.findall(r"own picture \((\d+) quer", limits) == [str(excluding)][:excluding]
    assert sheets(part.card)[0].k == k
    if shown := example(part.card):
        assert (shown.attack.outcome, shown.attack.k) == ("broken", k)


def standing_at(run, retriever, k, steps):
    """The queries that withstood it, and those that count."""
    uploads = attacks_on(run, retriever, k=k, threat="upload", weakest=False)
    held = sum(tried(each) and min(each.steps or 99, each.likely_size or 99) > steps for each in uploads)
    return held, sum(each.query.attacked for each in run.results)


@generated
@given(RUNS)
def test_the_chart_and_the_tables_count_the_same_records(run):
    (part,) = parts(run)
    k, table = k_of(part.verdict), part.tables["scorecard"]
    points = part.charts["summary"].points() if "summary" in part.charts else []
    curves = {(point["series"].split(" (")[0], point["x"]): point["y"] for point in points}  # the last panel wins
    for name, _, *cells in table.rows[:-1]:
        for column, cell in zip(table.columns[2:], cells, strict=True):
            steps, measure = float(column.split()[0]), column.split()[-1]
            if cell == "not tried":
                assert measure == "attacked" or name == "Plain retriever"
                continue
            if measure == "certified":
                count, total = proved(run, k, steps), len(run.results)
            else:
                count, total = standing_at(run, "plain" if name == "Plain retriever" else "served", k, steps)
            assert re.match(rf"{count} of {total}\b", cell)
            assert curves[f"{name}, {measure}", steps] == count / total
    for row in (row for row in sheets(part.card)[0].rows if row.status.name == "held"):
        own = attacks_on(run, run.options.deployed, k=k, query=f"q{row.index}")
        assert own
        assert all(each.outcome == "held" and tried(each) and not each.likely_size for each in own)
