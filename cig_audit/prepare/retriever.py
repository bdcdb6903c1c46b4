"""The retriever under audit: its plain side, its smoothed side, and all that stands in front of each."""

from dataclasses import dataclass, replace

from PIL import Image
from torch import Tensor

from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.config.settings import RetrieverSettings
from cig_core.batches import Batches
from cig_core.data.linear_resize import LinearResize
from cig_core.data.pixels import valid
from cig_core.data.preprocessing import Preprocessing
from cig_core.digests import digest
from cig_core.loading import load_model
from cig_core.models.denoisers import Denoiser, load_denoiser
from cig_core.models.hardened import hardened
from cig_core.models.students import Student, load_student
from cig_core.retriever import BoundQuery, Embedder, Model, Request


@dataclass(frozen=True)
class AuditedRetriever:
    plain: Model  # as the user has it. It also embeds the gallery
    smoothed: Model  # what reads the noisy copies: the same model, or that with a student for its image tower
    batches: Batches
    smoothed_batches: Batches
    linear_resize: LinearResize | None = None
    denoiser: Denoiser | None = None
    student: Student | None = None
    surrogate: Embedder | None = None  # --transfer-from. It is the attacker's, and no part of the retriever

    @classmethod
    def load(cls, settings: RetrieverSettings, batch_size: int | None = None) -> "AuditedRetriever":
        with seeded(Stream.of("load")):  # a factory that makes random weights makes the same ones every time
            plain = smoothed = load_model(settings)
            denoiser = load_denoiser(settings.denoiser, plain.device) if settings.denoiser else None
            student = load_student(settings.hardened, plain.device) if settings.hardened else None
            if student is not None:
                smoothed = hardened(plain, student)

        def batches(model: Model) -> Batches:
            side_by_side = model.thread_safe and denoiser is None and model.device.type == "cpu"
            return Batches(batch_size or Batches.size_for(model.image_size, model.device), side_by_side)

        resize = linear_resize(plain, smoothed.image_size) if student or settings.resize == "linear" else None
        return cls(plain, smoothed, batches(plain), batches(smoothed), resize, denoiser, student)

    @property
    def may_change(self) -> bool:
        return self.plain.may_change or self.denoiser is not None

    def front(self, sigma: float, seed: int = 0) -> NoisyFront:
        """The one place where the smoothed side's front is put together."""
        return NoisyFront(
            sigma, seed, self.smoothed_batches, None, self.smoothed_input, self.denoiser, self.smoothed.pixels
        )

    def smoothed_input(self, upload: Image.Image) -> Tensor:
        return (self.linear_resize or self.plain.preprocess)(upload)

    def covers_resize(self, upload: Image.Image) -> bool:
        """Whether one step in this upload moves each value of the smoothed side's input by at most 1/255."""
        stock = self.plain.preprocessing
        return self.linear_resize is not None or (stock is not None and stock.only_crops(*upload.size))

    def as_plain_input(self, images: Tensor) -> Tensor:
        return valid(images, self.plain.pixels)

    def bind_plain(self, request: Request) -> BoundQuery:
        assert isinstance(self.plain, Embedder)
        return self.behind_plain_front(self.plain.bind(request))

    def behind_plain_front(self, query: BoundQuery) -> BoundQuery:
        if (h := query.h) is None:
            return query
        return replace(query, h=lambda images, generators: h(self.as_plain_input(images), generators))

    def bind_smoothed(self, request: Request) -> BoundQuery:
        """Its h takes what `front` gives."""
        assert isinstance(self.smoothed, Embedder)
        return self.smoothed.bind(request)

    def weights_digest(self) -> str:
        return digest(self.smoothed.weights_digest(), self.denoiser.digest if self.denoiser else None)


def linear_resize(model: Model, size: int) -> LinearResize:
    """It frames an upload as the model does or, where that is the user's own code, by the central square."""
    return LinearResize(model.preprocessing or Preprocessing(model.image_size), size)
