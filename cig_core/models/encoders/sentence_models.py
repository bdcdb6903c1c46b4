"""A transformers CLIP or SigLIP inside a sentence-transformers folder."""

from cig_core.data.model_files import ModelFiles
from cig_core.errors import InputError
from cig_core.models.encoders import transformers_models
from cig_core.models.encoders.base import Encoder, EncoderSpec


def load(spec: EncoderSpec) -> Encoder:
    """modules.json lists the model, and then the layers that its embeddings pass through."""
    files = ModelFiles(spec.name)
    listed, config = files.json("modules.json"), files.config("config_sentence_transformers.json")
    if changing := [key for key in ("default_prompt_name", "truncate_dim") if config.get(key)]:
        raise InputError(
            f"{spec.name} sets {' and '.join(changing)}, which cig-audit does not follow. Wrap it in a --retriever"
        )
    try:
        subfolder = listed[0]["path"]
        later = [module["type"].rpartition(".")[2] for module in listed[1:]]
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{spec.name}: modules.json is not sentence-transformers' list of modules") from error
    if changing := [kind for kind in later if kind != "Normalize"]:
        raise InputError(
            f"{spec.name} passes its embeddings through {' and '.join(changing)}, which cig-audit does not follow. "
            "Wrap it in a --retriever"
        )
    return transformers_models.load(spec, subfolder)
