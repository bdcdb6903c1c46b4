"""Students that were never trained, for what does not depend on their weights."""

import hashlib

import torch

from cig_core.loading import load_model
from cig_core.models.hardened import teacher_of
from cig_core.models.student_networks import StudentNetwork
from cig_core.models.students import CARD, DTYPES, WEIGHTS, Card, serialised
from cig_core.spec import ModelSpec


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
    teacher = teacher_of(model)
    dimension = teacher.features(torch.rand(1, 3, model.image_size, model.image_size)).shape[1]
    return save_student(folder, unfrozen(dimension=dimension), teacher.fingerprint)
