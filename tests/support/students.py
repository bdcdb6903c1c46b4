"""Students that take no time to make."""

import hashlib
import json

import torch

from cig_core.data.preprocessing import LinearResize
from cig_core.loading import load_model
from cig_core.spec import ModelSpec
from cig_core.students import CARD, DTYPES, WEIGHTS, Card, Student, serialised
from cig_core.students.mlp import Group, Layout, Mlp
from cig_core.students.voting import StudentNetwork


def unfrozen(architecture="tiny", dimension=24):
    """Its batch norms have statistics and biases of their own, so that a mistake in folding them shows."""
    network = StudentNetwork(architecture, dimension, codes=5)
    with torch.no_grad():
        network.codes.normal_()
        for layer in network.modules():
            if "BatchNorm" in type(layer).__name__:
                for values in (layer.weight, layer.running_var):
                    values.uniform_(0.5, 1.5)
                for values in (layer.bias, layer.running_mean):
                    values.normal_(std=0.1)
    return network.eval()


def save_student(folder, network, teacher="someone", size=16, precision="float32"):
    weights = serialised(network.freeze(DTYPES[precision]))
    card = Card(
        architecture=network.architecture,
        precision=precision,
        size=size,
        sigma=0.1,
        dimension=len(network.centre),
        codes=len(network.codes),
        teacher=teacher,
        teacher_name="a toy",
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        recipe="",
        summary="",
        pictures=[],
    )
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / CARD).write_text(card.model_dump_json())
    return folder


@torch.no_grad()
def untrained_student_of(folder, **settings):
    model = load_model(ModelSpec(device="cpu", **settings))
    teacher = model.teacher()
    dimension = teacher.features(torch.rand(1, 3, model.image_size, model.image_size)).shape[1]
    return save_student(folder, unfrozen(dimension=dimension), teacher.fingerprint)


SMALL = Layout(
    groups=[Group(filters=48, kernel=4, shrink=2), Group(filters=6, kernel=3, cells=2, patches=2)], directions=12
)


def random_mlp(layout=SMALL, size=8, dimension=24, seed=0):
    """About half of its units are on, and some are about to switch."""
    network, generator = Mlp(layout, size, dimension), torch.Generator().manual_seed(seed)
    for units in network.groups:
        units.weight.normal_(std=units.weight.shape[1] ** -0.5, generator=generator)
        units.bias.normal_(std=0.05, generator=generator).sub_(units.weight.sum(dim=1) / 2)
    for values in (network.mix, network.basis):
        values.normal_(std=values.shape[1] ** -0.5, generator=generator)
    network.centre.normal_(std=0.01, generator=generator)
    return network


def mlp_card(network, teacher="someone", **weighing):
    return Card(
        weighing=weighing,
        architecture="mlp",
        precision="float32",
        size=network.size,
        against_steps=1,
        layout=network.layout,
        dimension=len(network.centre),
        teacher=teacher,
        teacher_name="a toy",
        weights_sha256=hashlib.sha256(serialised(network)).hexdigest(),
        recipe="",
        summary="",
        pictures=[],
    )


def as_student(network, **weighing):
    return Student(mlp_card(network, **weighing), network.double())


def reweigh(folder, **weighing):
    """The mean embedding is an arbitrary one."""
    card = json.loads((folder / CARD).read_text())
    card["weighing"] = {"mean_embedding": [0.02] * card["dimension"]} | weighing
    (folder / CARD).write_text(json.dumps(card))
    return folder


def save_mlp(folder, network, teacher="someone"):
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS).write_bytes(serialised(network))
    (folder / CARD).write_text(mlp_card(network, teacher).model_dump_json())
    return folder


@torch.no_grad()
def untrained_mlp_of(folder, **settings):
    model = load_model(ModelSpec(device="cpu", **settings))
    teacher = model.teacher()
    dimension = teacher.features(torch.rand(1, 3, model.image_size, model.image_size)).shape[1]
    return save_mlp(folder, random_mlp(dimension=dimension), teacher.fingerprint)


@torch.no_grad()
def trained_mlp_of(folder, pictures, **settings):
    """Random hidden units, and a ridge regression from them to the teacher's unit embeddings of `pictures`."""
    model = load_model(ModelSpec(device="cpu", **settings))
    teacher = model.teacher()
    wanted = torch.nn.functional.normalize(teacher.features(torch.stack(list(map(model.preprocess, pictures)))))
    dimension = wanted.shape[1]
    network = random_mlp(Layout(groups=SMALL.groups, directions=dimension), dimension=dimension)
    inputs = torch.stack(list(map(LinearResize(teacher.framing, network.size), pictures)))
    features = torch.cat([units(inputs) for units in network.groups], dim=1)
    centred = features - features.mean(dim=0)
    gram = centred.T @ centred + 1e-3 * len(pictures) * torch.eye(features.shape[1])
    network.mix = torch.linalg.solve(gram, centred.T @ (wanted - wanted.mean(dim=0))).T.contiguous()
    network.basis, network.centre = torch.eye(dimension), wanted.mean(dim=0) - network.mix @ features.mean(dim=0)
    return save_mlp(folder, network, teacher.fingerprint)
