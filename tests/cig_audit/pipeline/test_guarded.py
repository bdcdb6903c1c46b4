"""--keep and --guard: today's first results stay, and the other places are proved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cig_audit
from cig_audit import certify_ranks
from cig_audit.pipeline.base import Result
from cig_audit.pipeline.guarded import joined
from cig_audit.settings.reading import read_guard
from cig_audit.settings.run import RetrieverSettings
from tests.support.serving import audited, bounded_student, served_by
from tests.support.world import TOYS, final, select

ROWS = st.lists(st.integers(0, 11), unique=True, max_size=6)


@pytest.fixture
def guard(world, mlp):
    (file := world.root / "guard.toml").write_text(f"retriever = '{TOYS}:with_text'\nhardened = 'student'\n")
    return file


@given(ROWS, ROWS, st.integers(0, 5), st.integers(0, 6))
def test_the_list_starts_as_the_deployed_one_and_has_every_guarded_item(listed, own, keep, held):
    held = min(held, 6 - keep)
    rows = [each.row for each in joined([Result(row, guarded=i < held) for i, row in enumerate(own)], listed, keep, 6)]
    assert rows[: len(listed[:keep])] == listed[:keep]
    assert set(own[:held]) <= set(rows)
    assert len(set(rows)) == len(rows) == min(6, len({*listed, *own}))
    assert rows[: len(set(rows) & set(listed))] == [row for row in listed if row in rows]


def test_the_certificate_is_that_of_the_places_that_are_left(audit, mlp):
    alone = audit("--hardened", mlp, "--k 2", retriever="with_text")
    guarded = audit("--hardened", mlp, "--k 5 --keep 3", retriever="with_text", out="guarded")
    assert [row["upload_steps"] for row in final(guarded)] == [row["upload_steps"] for row in final(alone)]
    plain, served = (select(guarded["rankings"], retriever=name) for name in ("plain", "smoothed"))
    assert [each["served"][0]["top"][:3] for each in served] == [each["top"][:3] for each in plain]


def test_the_vote_guards_too(audit):
    (row,) = final(audit("--k 5 --keep 3 --sigma 0.05 --subset 1"))
    every_copy_votes = certify_ranks([1] * 200, sigma=0.05, k=2, early=True)
    assert (row["method"], row["radius"]) == ("served", pytest.approx(every_copy_votes.radius))


def test_a_guard_with_its_own_model_puts_back_what_the_deployed_service_lacks(audit, cli, world, guard):
    content = audit("--k 3 --keep 1 --guard", guard, retriever="worst_lists")
    assert all(row["upload_steps"] > 1 for row in final(content))
    run, own = world.root / "run", f"--retriever {TOYS}:worst_lists"
    assert "--guard" in cli("verify", run, own).err
    assert cli("verify", run, own, "--guard", guard).code == 0
    answer = served_by(run, guard=guard).answer(world.root / "ref-1.png", "text 1", exclude="item-11", certify=True)
    first, second = answer.results[:2]
    assert (first.id, first.kept, first.steps) == ("item-10.png", True, 0)
    assert (second.id, second.guarded, second.steps >= 1, answer.put_back) == ("item-01.png", True, True, 2)


def test_an_attack_must_beat_both_sides_with_one_upload(audit, world, mlp):
    flags = "--k 2 --keep 1 --subset 2 --attack pgd --attack-upload-steps 128 --threat upload --threat gallery"
    content = audit("--hardened", mlp, flags, retriever="with_text")
    served, wins = served_by(world.root / "run"), select(content["attacks"], retriever="served", variant="png")
    assert [each["outcome"] for each in wins] == ["broken"] * 2
    for win in wins:
        number = win["query"][1]
        assert f"item-0{number}.png" not in served.search(world.root / "run" / win["file"], f"text {number}")
    assert not any(each["contradicts"] for each in content["attacks"])
    assert {
        each["planted"] for each in select(content["attacks"], retriever="served", threat="gallery", goal="evict")
    } <= {2, None}


def test_the_guards_text_weight_is_the_deployed_one_unless_it_has_its_own(world):
    file, deployed = world.root / "guard.toml", RetrieverSettings(text_weight=3)
    for content, weight in (('model = "demo"', 3), ("text-weight = 2", 2)):
        file.write_text(content)
        assert read_guard(file, deployed).text_weight == weight


def test_a_changed_guard_is_not_served(world, guard):
    run = audited(world, "worst_lists", guard=guard, k=3, subset=1)
    guard.write_text(guard.read_text() + "image-size = 8")
    with pytest.raises(ValueError, match="guard changed"):
        served_by(run, guard=guard)


@pytest.mark.parametrize(
    ("flags", "message"), [("--keep 1", "no place to guard at K = 1"), ("--k 5 --keep 3 --serve-votes 3", "2 places")]
)
def test_a_guard_needs_places(cli, world, flags, message):
    assert message in cli("run", world.flags(), flags).err


def test_evaluate_scores_the_student_as_an_audit_does_and_keeps_the_plain_figures(audit, cli, world):
    world.ask(*(f"q{i},ref-{i}.png,,item-{(i + i % 2):02}" for i in range(10)))  # half of them want another item
    data = ["--gallery", world.gallery, "--queries", world.queries, "--retriever", f"{TOYS}:linear", "--json"]
    plain = cli("evaluate", data, "--k 3").json()
    student = ["--hardened", bounded_student(world), "--k", "3"]
    for keep in ([], ["--keep", "1"]):
        rankings = audit(student, keep, out=f"run{len(keep)}")["rankings"]
        scores = cli("evaluate", data, student, keep).json()
        assert scores["defended Recall@3 hits"] == sum(each["hits"] for row in rankings for each in row["served"])
        assert plain.items() <= scores.items()
    assert "only with a student" in cli("evaluate", data, "--k 3 --keep 1").err
    (file := world.root / "audit.toml").write_text('hardened = "not-trained-yet"\nk = 3\nkeep = 1\n')
    ran = cli("evaluate", file, data)
    assert (ran.json(), "only the plain retriever" in ran.err) == (plain, True)


def test_evaluate_gives_a_recall_of_one_unless_no_query_could_miss(world, rng):
    gallery = {f"item-{i}": Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype="uint8")) for i in range(51)}
    queries = [{"reference": gallery["item-0"].copy(), "target": "item-0"}]
    asked = {"retriever": f"{TOYS}:linear", "queries": queries}
    assert cig_audit.evaluate(gallery=gallery, **asked)["Recall@50"] == 1
    del gallery["item-50"]
    assert "Recall@50" not in cig_audit.evaluate(gallery=gallery, **asked)
