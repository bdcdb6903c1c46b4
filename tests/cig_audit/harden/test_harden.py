"""`cig-audit harden`, on pictures of one colour each and a teacher that reports the colour."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from cig_audit.settings.commands import harden_settings
from cig_audit.store import locked
from cig_core.demo import FILES
from cig_core.students import load_student, read_card
from cig_core.students.mlp_training import MlpTrainer
from cig_core.students.voting_training import StudentTrainer
from tests.support.world import ROOT, TOYS, final, results, save

TEACHER = """
import os
import torch

class Colour:
    image_size = 8

    def embed_gallery(self, images):
        with open(os.environ["TEACHER_LOG"], "a") as log:
            log.write(f"{len(images)}\\n")
        colour = images.mean(dim=(2, 3))
        return 50 * (colour - colour.mean(dim=1, keepdim=True))

    def embed_query(self, images, text):
        return self.embed_gallery(images)

def make():
    return Colour()
"""
COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "yellow": (200, 200, 60)}


class Shop:
    def __init__(self, root, cli):
        self.root, self.cli, self.log = root, cli, root / "log"
        (root / "teacher.py").write_text(TEACHER)
        rng = np.random.default_rng(0)
        for name, colour in COLOURS.items():
            save(np.full((8, 8, 3), colour), root / "gallery" / f"{name}.png")
            for folder, photos in (("photos", 10), ("unseen", 1)):
                for i in range(photos):
                    save(colour + rng.integers(-40, 41, (12, 10, 3)), root / folder / f"{name}-{i}.png")
        self.retriever = ["--retriever", f"{root / 'teacher.py'}:make", "--gallery", root / "gallery"]
        self.small = ["--student", "tiny", "--student-size", "8"]

    def with_mlp(self):
        self.small[1] = "mlp"
        return self

    def harden(self, *flags, out="student", images="photos", code=0):
        self.log.write_text("")
        photos = ["--images", self.root / images] if images else []
        ran = self.cli("harden", self.retriever, self.small, photos, "--out", self.root / out, *flags)
        assert ran.code == code, ran.err
        return ran

    def embedded(self):
        return sum(map(int, self.log.read_text().split()))

    def student(self, out="student"):
        return load_student(self.root / out, torch.device("cpu"))


@pytest.fixture
def shop(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("TEACHER_LOG", str(tmp_path / "log"))
    for name in ("_BATCH", "_SAMPLE"):  # an mlp's own would take most of these tests' time
        monkeypatch.setattr(f"cig_core.students.mlp_training.{name}", 32)
    return Shop(tmp_path, cli)


def test_a_student_learns_direction_and_length_and_is_certified_at_one_step(shop, cli):
    ran = shop.harden("--steps 60")
    assert "Of 2 held-out picture(s)" in ran.out and "first 1 for 100% at 1 step." in ran.out
    assert "42 pictures are few" in ran.err
    student = shop.student()
    assert (student.sigma, student.size, len(student.card.pictures)) == (0.04, 8, 42)
    assert sum(student.saw(Image.open(path)) for path in (shop.root / "photos").iterdir()) == 38  # 5% are held out
    colours = torch.tensor(list(COLOURS.values())) / 255
    features = 50 * (colours - colours.mean(dim=1, keepdim=True))
    found = student(colours.view(4, 3, 1, 1) + student.sigma * torch.randn(4, 3, 8, 8))
    assert ((found - features).norm(dim=1) < 0.35 * features.norm(dim=1)).all()

    queries = shop.root / "queries.csv"
    queries.write_text("id,reference,target\n" + "".join(f"{name},unseen/{name}-0.png,{name}\n" for name in COLOURS))
    flags = ["--queries", queries, "--hardened", shop.root / "student", "--out", shop.root / "run"]
    assert cli("run", shop.retriever, flags, "--n 300 --k 1 --serve-samples 64 --attack none").code == 0
    assert [row["upload_steps"] >= 1 for row in final(results(shop.root / "run"), method="served")] == [True] * 4


@pytest.mark.parametrize(("kind", "trainer"), [("tiny", StudentTrainer), ("mlp", MlpTrainer)])
def test_an_interrupted_run_resumes_to_the_same_student_and_the_teacher_works_once(shop, monkeypatch, kind, trainer):
    shop.small[1] = kind
    shop.harden("--steps 6", out="whole")
    first = shop.embedded()
    step = trainer.step

    def interrupted(self, share):
        if self.steps == 4:
            raise KeyboardInterrupt
        return step(self, share)

    with monkeypatch.context() as patch:
        patch.setattr("cig_audit.harden._SAVE_EVERY", 0)
        patch.setattr(trainer, "step", interrupted)
        shop.harden("--steps 6", code=3)
    assert first - shop.embedded() == 44
    assert "other pictures, settings or teacher" in shop.harden("--steps 7", code=2).err
    assert "Resuming after step 4" in shop.harden("--steps 6").err
    assert shop.student().digest() == shop.student("whole").digest()
    assert not (shop.root / "student" / "checkpoint.pt").exists()

    assert "finished already" in shop.harden("--steps 6").err
    assert "other pictures, settings or teacher" in shop.harden("--steps 6 --against-steps 5", code=2).err
    assert shop.student().digest() == shop.student("whole").digest()


class Clock:
    """Only the teacher's batches and the student's steps take time: a second each."""

    def __init__(self, monkeypatch, shop):
        self.shop, self.steps, self.stop_at = shop, 0, None
        step = StudentTrainer.step

        def timed(trainer, share):
            if self.steps == self.stop_at:
                raise KeyboardInterrupt
            self.steps += 1
            return step(trainer, share)

        monkeypatch.setattr(StudentTrainer, "step", timed)
        for module in ("cli.commands", "harden", "harden.teacher", "harden.measure"):
            monkeypatch.setattr(f"cig_audit.{module}.time", self)

    def monotonic(self):
        return len(self.shop.log.read_text().split()) + self.steps


def test_minutes_cover_the_teacher_and_the_student(shop, monkeypatch):
    clock = Clock(monkeypatch, shop)
    ran = shop.harden("--minutes 1 --batch-size 1")
    assert 50 <= clock.monotonic() <= 60
    assert 20 <= clock.steps <= 30
    assert "of the 44 pictures are used" in ran.err
    assert "ran out before training" in shop.harden("--minutes 0.01", out="short", code=2).err


def test_a_resumed_run_gets_the_time_that_was_left(shop, monkeypatch):
    monkeypatch.setattr("cig_audit.harden._SAVE_EVERY", 0)
    clock = Clock(monkeypatch, shop)
    clock.stop_at = 10
    shop.harden("--minutes 0.5", code=3)
    teachers_time, clock.stop_at = clock.monotonic() - 10, None
    shop.harden("--minutes 0.5")
    assert 25 <= teachers_time + clock.steps <= 30


def test_the_gallery_alone_is_enough_and_a_copy_of_it_is_no_more(shop):
    shutil.copytree(shop.root / "gallery", shop.root / "copy")
    for images in (None, "copy"):
        ran = shop.harden("--steps 1", images=images, out=f"from-{images}")
        assert "Warning: the student sees only the gallery's pictures" in ran.err
        assert "only the gallery's pictures" in shop.student(f"from-{images}").card.summary
        assert len(shop.student(f"from-{images}").card.pictures) == 3


def test_an_index_stands_in_for_the_gallery_and_a_broken_picture_is_left_out(shop):
    (shop.root / "photos" / "broken.png").write_text("no picture")
    (shop.root / "ids.txt").write_text("a\nb\nc\n")
    np.save(shop.root / "index.npy", np.eye(3, dtype=np.float32))
    shop.retriever[2:] = ["--index", shop.root / "index.npy", "--ids", shop.root / "ids.txt"]
    ran = shop.harden("--steps 1")
    assert "broken.png" in ran.err
    assert "in 3 gallery items" in ran.out
    assert "needs pictures" in shop.harden("--steps 1", images=None, code=2).err


def test_an_audit_file_gives_the_retriever_but_not_its_out_or_sigma(shop, cli):
    config = shop.root / "audit.toml"
    config.write_text('retriever = "teacher.py:make"\ngallery = "gallery"\nout = "run"\nsigma = [0.25, 0.5]\nn = 500\n')
    assert "--out is needed" in cli("harden", config).err
    assert cli("harden", config, shop.small, "--steps 1 --out", shop.root / "student").code == 0
    assert shop.student().sigma == 0.04


@pytest.mark.parametrize(
    ("flags", "architecture"),
    [
        ({}, "mlp"),
        ({"composer": "cirevl"}, "mlp"),
        ({"retriever": "own.py:make"}, "mlp"),
        ({"composer": "inversion"}, "resnet18"),
        ({"composer": "cig"}, "resnet18"),
        ({"sigma": 0.1}, "resnet18"),
        ({"student_precision": "bf16"}, "resnet18"),
        ({"student_size": 224}, "resnet18"),
        ({"student": "tiny"}, "tiny"),
    ],
)
def test_the_default_is_an_mlp_where_that_can_work(tmp_path, flags, architecture):
    assert harden_settings(None, {"out": tmp_path, "gallery": tmp_path} | flags).architecture == architecture


@pytest.mark.parametrize("left", [None, b"", b"other bytes"])
def test_a_student_whose_weights_are_gone_is_trained_again(shop, left):
    shop.with_mlp().harden("--steps 1")
    before, weights = shop.student().digest(), shop.root / "student" / "student.safetensors"
    weights.unlink() if left is None else weights.write_bytes(left)
    assert "trained again" in shop.harden("--steps 1").err
    assert shop.student().digest() == before


def test_bad_input_is_named(shop):
    assert "not both" in shop.harden("--steps 1 --minutes 1", code=2).err
    assert "one trade-off is --against-steps" in shop.harden("--student mlp --sigma 0.1", code=2).err
    assert "not both" in shop.harden("--sigma 0.1 --against-steps 2", code=2).err
    assert "no such folder" in shop.harden(images="absent", code=2).err
    assert "needs a folder" in shop.harden(out="teacher.py", code=2).err
    with locked(shop.root / "student"):
        assert "in use by another" in shop.harden(code=2).err
    (shop.root / "student" / "checkpoint.pt").write_text("half a file")
    assert "checkpoint.pt is damaged" in shop.harden(code=2).err
    (shop.root / "gallery" / "red.png").unlink()
    assert "at the very least" in shop.harden(images=None, out="few", code=2).err


def test_the_default_serves_well_without_bf16_and_a_bf16_student_says_that_it_does_not(shop, monkeypatch, caplog):
    monkeypatch.setattr("cig_audit.harden.recipe.cpu_has_bf16", lambda: True)
    monkeypatch.setattr("cig_core.students.cpu_has_bf16", lambda: False)
    shop.harden("--steps 1")
    assert shop.student().precision == "float32" and "emulates" not in caplog.text
    assert load_student(ROOT / "tests" / "stored_students" / "v1", torch.device("cpu")).precision == "bf16"
    assert "only emulates" in caplog.text


@pytest.mark.parametrize("kind", ["tiny", "mlp"])
def test_on_a_gpu(cli, world, gpu, kind):
    flags = ["--retriever", f"{TOYS}:movable", "--gallery", world.gallery, "--device", "cuda"]
    ran = cli("harden", flags, f"--student {kind} --student-precision float32 --steps 2 --out", world.root / "student")
    assert ran.code == 0, ran.err
    student = load_student(world.root / "student", torch.device("cuda"))
    assert student(torch.rand(2, 3, 32, 32, device="cuda")).device.type == "cuda"


@pytest.mark.parametrize(("more", "codes"), [("", 0), ("Colour.text_vector = lambda self, text: torch.ones(3)", 4)])
def test_codes_are_kept_only_against_a_text(shop, monkeypatch, more, codes):
    monkeypatch.setattr("cig_core.students.voting_training._CODES", 4)  # so that 40 pictures are enough for them
    (shop.root / "teacher.py").write_text(TEACHER + more)
    shop.harden("--steps 2")
    assert shop.student().card.codes == codes


def test_an_mlp_learns_and_is_measured_at_one_step_and_at_its_own(shop):
    ran = shop.with_mlp().harden("--steps 30 --against-steps 3")
    assert "first 1 for 100% at 1 step and 100% at 3 steps" in ran.out
    student, colours = shop.student(), torch.tensor(list(COLOURS.values())) / 255
    assert (student.bounded, student.sigma, student.card.against_steps) == (True, None, 3)
    gallery = torch.nn.functional.normalize(colours - colours.mean(dim=1, keepdim=True))
    assert (student(colours.view(4, 3, 1, 1).expand(4, 3, 8, 8)) @ gallery.T).argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_the_measure_of_a_student_that_has_learnt_nothing_is_that_of_a_blind_list(shop, monkeypatch):
    monkeypatch.setattr("cig_audit.harden.teacher._HELD_OUT_SHARE", 0.5)
    monkeypatch.setattr(MlpTrainer, "step", lambda self, share: setattr(self, "steps", 1) or 0.0)
    at_one, at_two, blind = map(int, re.findall(r"(\d+)%", shop.with_mlp().harden("--steps 1").out))
    assert 0 < at_one == at_two == blind < 50


def test_against_steps_sets_a_voting_students_noise(shop):
    assert "at 1 step and" in shop.harden("--steps 1 --against-steps 2").out
    assert shop.student().sigma == 0.08


@pytest.mark.parametrize("votes", [False, True])
def test_a_student_and_an_audit_share_their_embeddings(shop, cli, votes):
    shop = shop if votes else shop.with_mlp()
    queries = shop.root / "queries.csv"
    queries.write_text("reference,target\nunseen/red-0.png,red\n")
    shop.harden("--steps 1 --no-cache", out="fresh")
    without_cache = shop.embedded()
    assert cli("evaluate", shop.retriever, "--queries", queries).code == 0
    shop.harden("--steps 1")
    probes = shop.embedded() - 40  # the gallery's 4 are not embedded again
    assert without_cache + 2 == probes + 44  # the cache's key takes two more probes
    assert shop.student().digest() == shop.student("fresh").digest()


def test_references_and_their_jpeg_copies_are_withheld_and_other_copies_are_known(shop, cli, rng):
    pictures = {name: smooth_picture(rng) for name in ("gallery/item", "unseen/photo", "photos/other")}
    for name, picture in pictures.items():
        picture.save(shop.root / f"{name}.png")
    pictures["unseen/photo"].resize((96, 96)).save(shop.root / "photos" / "copy.jpg", quality=60)
    (shop.root / "queries.csv").write_text("reference,target\nitem,red\nunseen/photo.png,red\n")
    config = shop.root / "audit.toml"
    config.write_text('retriever = "teacher.py:make"\ngallery = "gallery"\nqueries = "queries.csv"\n')
    ran = cli("harden", config, shop.small, "--steps 1 --images", shop.root / "photos", "--out", shop.root / "student")
    assert "2 picture(s) are withheld" in ran.err
    student = shop.student()
    pictures["photos/other"].save(shop.root / "other.jpg", quality=60)
    seen = ["gallery/item.png", "unseen/photo.png", "photos/copy.jpg", "photos/other.png", "other.jpg"]
    assert [student.saw(Image.open(shop.root / name)) for name in seen] == [False, False, False, True, True]


def smooth_picture(rng):
    return Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((128, 128))


def test_other_pictures_under_the_same_names_are_another_recipe(shop):
    shop.harden("--steps 1")
    save(np.full((8, 8, 3), (1, 2, 99)), shop.root / "photos" / "red-0.png")
    assert "other pictures, settings or teacher" in shop.harden("--steps 1", code=2).err


def test_an_mlp_guards_an_inversion_composer_that_has_weights_of_its_own(shop):
    shop.retriever[:2] = ["--model", "demo", "--inversion-weights", FILES / "inversion.safetensors"]
    assert "--guard FILE" in shop.with_mlp().harden("--steps 1 --composer inversion", images=None).out


def test_another_composer_is_another_recipe(shop):
    shop.retriever[:2] = ["--model", "demo"]
    shop.harden("--steps 1 --composer image", images=None)
    assert "other pictures, settings or teacher" in shop.harden("--steps 1 --composer sum", images=None, code=2).err


@pytest.mark.parametrize("kind", ["tiny", "mlp"])
def test_a_query_tower_that_changes_outside_its_file_is_another_teacher(shop, monkeypatch, kind):
    changing = 'Colour.embed_query = lambda self, x, text: self.embed_gallery(x).roll(int(os.environ["TURN"]), 1)'
    (shop.root / "teacher.py").write_text(TEACHER + changing)
    shop.small[1] = kind
    monkeypatch.setenv("TURN", "1")
    shop.harden("--steps 1")
    monkeypatch.setenv("TURN", "2")
    assert "other pictures, settings or teacher" in shop.harden("--steps 1", code=2).err
    shop.harden("--steps 1", out="cached")
    shop.harden("--steps 1 --no-cache", out="fresh")
    assert shop.student("cached").digest() == shop.student("fresh").digest() != shop.student().digest()


def test_a_teacher_that_reuses_one_buffer_gives_the_same_student(shop):
    shop.harden("--steps 1 --batch-size 4", out="plain")
    reusing = """
BUFFER = torch.zeros(4, 3)
Colour.embed_query = lambda self, x, text: BUFFER[: len(x)].copy_(self.embed_gallery(x))
"""
    (shop.root / "teacher.py").write_text(TEACHER + reusing)
    shop.harden("--steps 1 --batch-size 4")
    assert shop.student().digest() == shop.student("plain").digest()


def test_another_models_index_of_the_same_width_is_refused(shop):
    (shop.root / "ids.txt").write_text("\n".join(COLOURS))
    np.save(shop.root / "index.npy", np.eye(3, dtype=np.float32)[[1, 2, 0, 1]])
    flags = ["--index", shop.root / "index.npy", "--ids", shop.root / "ids.txt"]
    assert "the index disagrees with the model" in shop.harden("--steps 1", flags, code=2).err


@pytest.mark.parametrize("value", [0, np.nan])
def test_an_index_with_a_vector_of_no_direction_is_refused_before_training(shop, value):
    (shop.root / "ids.txt").write_text("a\nb\nc\n")
    np.save(shop.root / "index.npy", np.diag(np.float32([1, value, 1])))
    shop.retriever[2:] = ["--index", shop.root / "index.npy", "--ids", shop.root / "ids.txt"]
    ran = shop.with_mlp().harden("--steps 1", code=2)
    assert 'the vector of "b" is zero, NaN or infinite' in ran.err and "Trained" not in ran.err


def test_a_picture_in_a_format_that_is_not_read_is_left_out_by_name(shop):
    for name in ("phone.heic", "camera.dng"):
        (shop.root / "photos" / name).write_bytes(b"\0\0\0\x18ftypheic")
    ran = shop.harden("--steps 1")
    assert "phone.heic" in ran.err and "camera.dng" in ran.err


def tuning_file(world, rows, header="reference,text,target"):
    (file := world.root / "tuning.csv").write_text("\n".join([header, *rows]))
    return file


def tuned(cli, world, tuning, *flags, retriever="with_text", code=0):
    teacher = ["--retriever", f"{TOYS}:{retriever}", "--gallery", world.gallery, "--queries", world.queries]
    ran = cli(
        "harden", teacher, "--student-size 8 --steps 1 --k 1 --tuning", tuning, "--out", world.root / "student", *flags
    )
    assert ran.code == code, ran.err
    return ran


def test_tuning_finds_that_the_thumbnail_matches_copies_and_no_audited_query_chooses(cli, world, audit):
    world.ask(*(f"q{i},ref-{i}.png,text {i},item-{i:02}" for i in range(4)))
    ran = tuned(
        cli, world, tuning_file(world, [f"ref-{i}.png,text {i},item-{i:02}" for i in range(3, 10)]), "--against-steps 8"
    )
    assert "1 tuning queries are left out" in ran.err and "Of 6 tuning queries" in ran.out and "100% at 8" in ran.out
    weighing = read_card(world.root / "student").weighing
    assert (weighing.student, weighing.thumbnail > 0, weighing.edges) == (0, True, 0)
    pixels = np.stack([np.asarray(Image.open(file)) / 255 for file in world.gallery.iterdir()])
    assert weighing.thumbnail_spread == pytest.approx(2 * pixels.var(axis=0).sum())
    world.ask(*(f"q{i},ref-{i}.png,text {i},item-{i:02}" for i in (0, 3, 4)))
    content = audit("--k 1 --hardened", world.root / "student", retriever="with_text")
    assert {query["id"]: query["trained_on"] for query in content["queries"]} == {"q0": False, "q3": False, "q4": True}
    assert min(row["upload_steps"] for row in final(content)) > 8


def test_where_the_picture_tells_nothing_it_is_ignored_and_the_last_line_says_so(cli, world):
    ran = tuned(
        cli,
        world,
        tuning_file(world, [f"ref-{i}.png,item-00" for i in range(4, 12)], "reference,target"),
        "--against-steps 32 --k 11",
    )
    assert read_card(world.root / "student").weighing.ignores_picture
    assert "That is no defence" in ran.out.splitlines()[-1]


def test_tuning_references_are_withheld_and_other_tuning_is_another_recipe(cli, world):
    tuned(cli, world, tuning_file(world, ["item-05,text,item-06"]))
    assert not load_student(world.root / "student", torch.device("cpu")).saw(Image.open(world.gallery / "item-05.png"))
    assert "other pictures" in tuned(cli, world, tuning_file(world, ["item-05,text,item-07"]), code=2).err
    assert "a picture of the audit's" in tuned(cli, world, world.queries, code=2).err


def test_a_vote_is_weighed_against_the_text_but_has_no_looks(cli, world):
    tuning = tuning_file(world, ["ref-5.png,text,item-05"])
    assert "thumbnail 0, edges 0" in tuned(cli, world, tuning, "--student tiny").out
    ran = cli(
        "harden --model demo --composer inversion --student tiny --gallery",
        world.gallery,
        "--tuning",
        tuning,
        "--out",
        world.root / "other",
    )
    assert (ran.code, "leave it out" in ran.err) == (2, True), ran.err


@pytest.mark.parametrize(
    ("more", "only_looks"), [("", False), ("Colour.text_vector = lambda self, text: torch.ones(3)", True)]
)
def test_without_tuning_a_student_beside_a_text_keeps_its_weight(shop, monkeypatch, more, only_looks):
    monkeypatch.setattr("cig_audit.harden.teacher._HELD_OUT_SHARE", 0.6)
    (shop.root / "teacher.py").write_text(TEACHER + more)
    ran = shop.with_mlp().harden("--steps 1")
    weighing = shop.student().card.weighing
    assert (weighing.thumbnail > 0, "100% at 2 steps" in ran.out) == (True, True)
    assert (weighing.student == weighing.mean == 1, "With --tuning" in ran.out) == (only_looks, only_looks)
