import open_clip
import pytest
import torch
import torch.nn.functional as F

from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.models.encoders import load_encoder
from cig_core.models.inversion import InversionNetwork, Inverter, load_network
from cig_core.retriever import Request
from cig_core.spec import ModelSpec
from tests.support import tiny

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LONG = "is red and " * 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tiny.clip(folder := tmp_path_factory.mktemp("tiny") / "clip")
    return folder


@pytest.fixture
def inverter(folder):
    return Inverter.load(load_encoder(str(folder), None, torch.device("cpu")), folder / "phi.pt")


def composer(folder, preset):
    options = {"inversion": preset, "inversion_weights": folder / "phi.pt", "device": "cpu"}
    return load_model(ModelSpec(model=str(folder), composer="inversion", **options))


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize(
    ("preset", "texts", "sentences"),
    [
        ("lincir", ("is red",), ["a photo of dog that is red"]),
        ("searle", ("costs $ 5 or * more",), ["a photo of dog that costs $ 5 or * more"]),
        ("pic2word", ("has a * and a $",), ["a photo of dog , has a * and a $"]),
        ("lincir", (" ",), ["a photo of dog"]),
        ("lincir", (LONG,), [f"a photo of dog that {LONG}"]),
        (
            "searle",
            ("Is red.", " is long?"),
            ["a photo of dog that is red and is long", "a photo of dog that is long and is red"],
        ),
        ("lincir", ("", "is long"), ["a photo of dog that is long"]),
        ("pic2word", ("is red.", "is long"), ["a photo of dog , is long and is red."]),
    ],
)
def test_a_real_words_embedding_gives_open_clips_own_encoding(folder, preset, texts, sentences, shortcut):
    inversion = composer(folder, preset)
    inverter, model = inversion.inverter, inversion.encoder.module
    dog = model.token_embedding(open_clip.tokenize("dog")[:, 1])
    inverter.words = lambda images, image_tower: dog.expand(len(images), -1)
    assert inverter.tower.has_shortcut
    inverter.tower.has_shortcut = shortcut
    bound = inversion.bind(Request(texts, IMAGES[0]))
    expected = F.normalize(model.encode_text(open_clip.tokenize(sentences), normalize=True).mean(0, keepdim=True))
    torch.testing.assert_close(bound.vectors(IMAGES), expected.expand(2, -1))
    assert bool(bound.notice) == (texts == (LONG,))


def test_it_is_batched_and_differentiable(folder):
    bound = composer(folder, "lincir").bind(Request(("is red",), IMAGES[0]))
    images = IMAGES.clone().requires_grad_()
    vectors = bound.vectors(images)
    torch.testing.assert_close(vectors[1], bound.vectors(IMAGES[1:])[0])
    gradient = torch.autograd.grad(vectors[0, 0], images)[0]
    assert gradient[0].abs().min() > 0 == gradient[1].abs().max()


@pytest.mark.parametrize(
    ("wrapper", "names", "activation"),
    [
        ("Phi", ("layers.0", "layers.3", "layers.6"), F.gelu),
        ("state_dict_img2text", ("module.layers.0.0", "module.layers.1.0", "module.fc_out"), F.relu),
    ],
)
def test_the_published_checkpoint_layouts(tmp_path, wrapper, names, activation):
    layers = [torch.nn.Linear(*sizes) for sizes in ((12, 9), (9, 9), (9, 16))]
    weights = {
        f"{name}.{k}": v for name, layer in zip(names, layers, strict=True) for k, v in layer.state_dict().items()
    }
    torch.save({wrapper: weights, "epoch": 3, "name": "run"}, tmp_path / "saved.pt")
    x = torch.randn(4, 12)
    torch.testing.assert_close(
        load_network(tmp_path / "saved.pt")[0](x), layers[2](activation(layers[1](activation(layers[0](x)))))
    )


def test_pic2words_own_clip_weights_are_used(inverter, tmp_path):
    other = tiny.clip(tmp_path / "other")
    saved = {
        "state_dict_img2text": inverter.network.state_dict(),
        "state_dict": {f"module.{k}": v for k, v in other.state_dict().items()},
    }
    torch.save(saved, tmp_path / "saved.pt")
    loaded = Inverter.load(inverter.encoder, tmp_path / "saved.pt").encoder
    expected = load_encoder(str(tmp_path / "other"), None, torch.device("cpu"))
    torch.testing.assert_close(loaded.encode_image(IMAGES), expected.encode_image(IMAGES))
    assert loaded.digest() == expected.digest()


def test_a_checkpoint_that_does_not_fit_names_both_shapes(inverter, tmp_path):
    torch.save({"Phi": InversionNetwork(768, 8, 768).state_dict()}, tmp_path / "large.pt")
    with pytest.raises(InputError, match=r"large\.pt maps 768 → 768, but the backbone needs 12 → 16"):
        Inverter.load(inverter.encoder, tmp_path / "large.pt")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"Phi": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="safe to load"):
        load_network(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()
