"""`cig-audit harden`, on pictures of one colour each and a teacher that reports the colour."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from cig_audit.storage.student_folder import locked
from cig_core.models.students import load_student
from cig_core.training.student import StudentTrainer
from tests.support.world import TOYS, final, results, save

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
    return Shop(tmp_path, cli)


def test_a_student_learns_direction_and_length_and_is_certified_at_one_step(shop, cli):
    ran = shop.harden("--steps 60")
    assert "is the same 100% of the time" in ran.out
    assert "42 pictures are few" in ran.err
    student = shop.student()
    assert (student.sigma, student.size, student.training_pictures) == (0.04, 8, 42)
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


def test_an_interrupted_run_resumes_to_the_same_student_and_the_teacher_works_once(shop, monkeypatch):
    shop.harden("--steps 6", out="whole")
    first = shop.embedded()
    step = StudentTrainer.step

    def interrupted(self, share):
        if self.steps == 4:
            raise KeyboardInterrupt
        return step(self, share)

    with monkeypatch.context() as patch:
        patch.setattr("cig_audit.execute.harden._SAVE_EVERY", 0)
        patch.setattr(StudentTrainer, "step", interrupted)
        shop.harden("--steps 6", code=3)
    assert first - shop.embedded() == 44
    assert "other pictures, settings or teacher" in shop.harden("--steps 7", code=2).err
    assert "Resuming after step 4" in shop.harden("--steps 6").err
    assert shop.student().digest() == shop.student("whole").digest()
    assert not (shop.root / "student" / "checkpoint.pt").exists()

    assert "finished already" in shop.harden("--steps 6").err
    assert "other pictures, settings or teacher" in shop.harden("--steps 6 --sigma 0.1", code=2).err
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
        for module in ("cli.hardening", "execute.harden"):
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
    monkeypatch.setattr("cig_audit.execute.harden._SAVE_EVERY", 0)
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
        assert "only the gallery's pictures" in shop.student(f"from-{images}").summary
        assert shop.student(f"from-{images}").training_pictures == 3


def test_an_index_stands_in_for_the_gallery_and_a_broken_picture_is_left_out(shop):
    (shop.root / "photos" / "broken.png").write_text("no picture")
    (shop.root / "ids.txt").write_text("a\nb\nc\n")
    np.save(shop.root / "index.npy", np.eye(3, dtype=np.float32))
    shop.retriever[2:] = ["--index", shop.root / "index.npy", "--ids", shop.root / "ids.txt"]
    ran = shop.harden("--steps 1")
    assert "broken.png" in ran.err
    assert "nearest of 3 gallery items" in ran.out
    assert "needs pictures" in shop.harden("--steps 1", images=None, code=2).err


def test_an_audit_file_gives_the_retriever_but_not_its_out_or_sigma(shop, cli):
    config = shop.root / "audit.toml"
    config.write_text('retriever = "teacher.py:make"\ngallery = "gallery"\nout = "run"\nsigma = [0.25, 0.5]\nn = 500\n')
    assert "--out is needed" in cli("harden", config).err
    assert cli("harden", config, shop.small, "--steps 1 --out", shop.root / "student").code == 0
    assert shop.student().sigma == 0.04


def test_bad_input_is_named(shop):
    assert "not both" in shop.harden("--steps 1 --minutes 1", code=2).err
    assert "no such folder" in shop.harden(images="absent", code=2).err
    assert "needs a folder" in shop.harden(out="teacher.py", code=2).err
    with locked(shop.root / "student"):
        assert "another `cig-audit harden`" in shop.harden(code=2).err
    (shop.root / "student" / "checkpoint.pt").write_text("half a file")
    assert "checkpoint.pt is damaged" in shop.harden(code=2).err
    (shop.root / "gallery" / "red.png").unlink()
    assert "at the very least" in shop.harden(images=None, out="few", code=2).err


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16"), (False, "float32")])
def test_bf16_is_used_where_there_is_any(shop, monkeypatch, has_bf16, precision):
    monkeypatch.setattr("cig_audit.execute.harden.cpu_has_bf16", lambda: has_bf16)
    shop.harden("--steps 1")
    assert shop.student().precision == precision


def test_on_a_gpu(cli, world, gpu):
    flags = ["--retriever", f"{TOYS}:movable", "--gallery", world.gallery, "--device", "cuda"]
    ran = cli("harden", flags, "--student tiny --student-precision float32 --steps 2 --out", world.root / "student")
    assert ran.code == 0, ran.err
    student = load_student(world.root / "student", torch.device("cuda"))
    assert student(torch.rand(2, 3, 32, 32, device="cuda")).device.type == "cuda"


@pytest.mark.parametrize(("more", "codes"), [("", 0), ("Colour.text_vector = lambda self, text: torch.ones(3)", 4)])
def test_codes_are_kept_only_against_a_text(shop, monkeypatch, more, codes):
    monkeypatch.setattr("cig_core.training.student_loss._CODES", 4)  # so that 40 pictures are enough for them
    (shop.root / "teacher.py").write_text(TEACHER + more)
    shop.harden("--steps 2")
    assert shop.student().card.codes == codes
