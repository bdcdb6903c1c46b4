"""The models that a spec names, loaded, with all that stands in front of each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from PIL import Image
from torch import Tensor

from certify.noise import NoisyFront, Stream, seeded
from cig_audit.settings.spec import PipelineSpec
from cig_core.batches import Batches
from cig_core.data.preprocessing import LinearResize, Preprocessing, valid
from cig_core.digests import digest
from cig_core.loading import load_model
from cig_core.models.denoisers import Denoiser, load_denoiser
from cig_core.retriever import Model
from cig_core.students import Student, load_student
from cig_core.students.teacher import GalleryLooks, Hardened


@dataclass(frozen=True)
class Models:
    plain: Model  # as the user has it
    defended: Model  # whose gallery vectors and text the defended side uses: the guard's own model, or else the same
    smoothed: Model  # what reads the defended side's input: that model, with the student for its image tower
    batches: Batches
    smoothed_batches: Batches
    copy_pixels: str
    linear_resize: LinearResize | None = None
    denoiser: Denoiser | None = None
    student: Student | None = None
    surrogate: Model | None = None  # --transfer-from. It is the attacker's, and no part of the retriever
    one_at_a_time: Callable[[Model], AbstractContextManager[object]] = nullcontext  # where threads share them

    @classmethod
    def load(cls, spec: PipelineSpec, batch_size: int | None = None) -> "Models":
        settings = spec.retriever
        with seeded(Stream.of("load")):  # a factory that makes random weights makes the same ones every time
            plain = load_model(settings)
            denoiser = load_denoiser(settings.denoiser, plain.device) if settings.denoiser else None
        with seeded(Stream.of("load")):  # and the same as when `harden` loaded it
            defended = load_model(spec.guard) if spec.guard else plain
            student = load_student(settings.hardened, defended.device) if settings.hardened else None
            smoothed = Hardened(defended, student) if student else defended

        def batches(model: Model) -> Batches:
            side_by_side = model.thread_safe and denoiser is None and model.device.type == "cpu"
            return Batches(batch_size or Batches.size_for(model.image_size, model.device), side_by_side)

        resize = None
        if student or settings.resize == "linear":
            # Where the framing is the user's own code, it takes the central square.
            resize = LinearResize(defended.preprocessing or Preprocessing(defended.image_size), smoothed.image_size)
        pixels = spec.copy_pixels or smoothed.pixels
        return cls(plain, defended, smoothed, batches(plain), batches(smoothed), pixels, resize, denoiser, student)

    @property
    def looks(self) -> GalleryLooks | None:
        """What reads the looks of the gallery's pictures, where the student's weighing counts them."""
        if self.student is None or self.linear_resize is None or not self.student.looks.width:
            return None
        return GalleryLooks(self.student, self.linear_resize)

    def defended_side(self) -> "Models":
        """As if the guard's own model were the plain one."""
        if self.defended is self.plain:
            return self
        size = min(self.smoothed_batches.size, Batches.size_for(self.defended.image_size, self.defended.device))
        return replace(self, plain=self.defended, batches=Batches(size))

    @property
    def may_change(self) -> bool:
        """Whether what is proved runs the user's code or calls a service."""
        return self.defended.may_change or self.denoiser is not None

    @property
    def adds_text(self) -> bool:
        """Whether the defended side's query is the student's answer plus a vector of the text alone."""
        return self.student is not None and self.defended.adds

    def turn_of(self, model: Model) -> AbstractContextManager[object]:
        """Around a call of the model."""
        with_denoiser = model is self.smoothed and self.denoiser is not None
        return nullcontext() if model.thread_safe and not with_denoiser else self.one_at_a_time(model)

    def front(self, sigma: float, seed: int = 0) -> NoisyFront:
        """The one place where the noisy front is put together."""
        return NoisyFront(sigma, seed, self.smoothed_batches, denoiser=self.denoiser, pixels=self.copy_pixels)

    def plain_input(self, upload: Image.Image) -> Tensor:
        with self.turn_of(self.plain):
            return self.plain.preprocess(upload).to(self.plain.device)

    def smoothed_input(self, upload: Image.Image) -> Tensor:
        if self.linear_resize is not None:
            return self.linear_resize(upload).to(self.smoothed.device)
        with self.turn_of(self.defended):
            return self.defended.preprocess(upload).to(self.smoothed.device)

    def covers_resize(self, upload: Image.Image) -> bool:
        """Whether one step in this upload moves each value of the defended side's input by at most 1/255."""
        stock = self.defended.preprocessing
        return self.linear_resize is not None or (stock is not None and stock.only_crops(*upload.size))

    def as_plain_input(self, images: Tensor) -> Tensor:
        return valid(images, self.plain.pixels)

    def stop_at(self, deadline: float | None) -> None:
        self.batches.deadline = self.smoothed_batches.deadline = deadline

    def weights_digest(self) -> str:
        of_defended = digest(self.smoothed.weights_digest(), self.denoiser.digest if self.denoiser else None)
        return of_defended if self.defended is self.plain else digest(of_defended, self.plain.weights_digest())
