"""How the output of a transformers image model becomes one vector."""

from typing import Any

from torch import Tensor, nn

from cig_core.errors import InputError

IN_WORDS = {
    "projection": "the projection (image_embeds)",
    "pooler": "the model's pooler (pooler_output)",
    "cls": "the class token",
    "classifier": "the classifier's input",
    "mean": "the mean of the patches",
    "max": "the maximum over the patches",
}


def available_poolings(network: Any, output: Any) -> list[str]:
    """Those that the network offers, the library's first."""
    states = getattr(output, "last_hidden_state", None)
    offered = {
        "projection": getattr(output, "image_embeds", None) is not None,
        "pooler": getattr(output, "pooler_output", None) is not None,
        "cls": states is not None and states.ndim == 3 and _has_class_token(network),
        "mean": states is not None,
        "max": states is not None,
    }
    return [pooling for pooling, is_offered in offered.items() if is_offered]


def own_pooling(model: Any, network: Any, available: list[str]) -> str:
    """The one that the model was trained with. ViT's tanh pooler is not: its classifiers read the class token."""
    tanh_pooler = isinstance(getattr(getattr(network, "pooler", None), "dense", None), nn.Linear)
    for pooling in ("projection", "cls") if tanh_pooler else ("projection", "pooler", "cls"):
        if pooling in available:
            return pooling
    if type(model).__name__.endswith("ForImageClassification") and type(model.classifier) is nn.Linear:
        return "classifier"
    if "mean" not in available:
        raise InputError(f"a {type(model).__name__} gives no embedding of a picture; wrap it in a --retriever")
    return "mean"


def pooled(network: Any, output: Any, pooling: str, size: int) -> Tensor:
    if pooling == "projection":
        return output.image_embeds
    if pooling == "pooler":
        return output.pooler_output.flatten(1)
    if pooling == "classifier":
        return output.logits  # the loader took the classifier out
    if pooling == "cls":
        return output.last_hidden_state[:, 0]
    patches = output.last_hidden_state
    if patches.ndim == 4:
        patches = patches.flatten(2).transpose(1, 2)
    elif _has_class_token(network):  # it and any registers come first
        patches = patches[:, -((size // network.config.patch_size) ** 2) :]
    return patches.mean(dim=1) if pooling == "mean" else patches.amax(dim=1)


def _has_class_token(network: Any) -> bool:
    return any(name.endswith(("cls_token", "class_embedding")) for name, _ in network.named_parameters())
