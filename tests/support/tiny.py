"""The real architectures, a few channels wide, with random weights."""

import json

import diffusers
import open_clip
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from cig_core.models.inversion import InversionNetwork

END = 49407


def clip(folder, width=16, dimension=12, quick_gelu=False, **vision):
    """Saves an open_clip model and an inversion network for it, and returns the model."""
    config = {
        "embed_dim": dimension,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 16, "patch_size": 4, "layers": 2, "width": 16, "head_width": 8} | vision,
        "text_cfg": {"context_length": 77, "vocab_size": END + 1, "layers": 3, "width": width, "heads": 2},
    }
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "ln_" in name:  # these start as 0 or 1, which would hide a mistake
            parameter += 0.2 * torch.randn_like(parameter)
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save({"Phi": InversionNetwork(dimension, 20, width).state_dict()}, folder / "phi.pt")
    return model


def as_transformers(model, quick_gelu, kind):
    """The same text tower in transformers' classes, which is what diffusers' pipelines run."""
    width = model.ln_final.weight.numel()
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=3,
        num_attention_heads=2,
        projection_dim=model.text_projection.shape[1],
        hidden_act="quick_gelu" if quick_gelu else "gelu",
        eos_token_id=END,
    )
    weights = {
        "embeddings.token_embedding.weight": model.token_embedding.weight,
        "embeddings.position_embedding.weight": model.positional_embedding,
        "text_projection.weight": model.text_projection.T,
    }
    for kind_of in ("weight", "bias"):
        weights[f"final_layer_norm.{kind_of}"] = getattr(model.ln_final, kind_of)
        for i, block in enumerate(model.transformer.resblocks):
            parts = dict(zip("qkv", getattr(block.attn, f"in_proj_{kind_of}").chunk(3), strict=True))
            named = {f"self_attn.{letter}_proj": part for letter, part in parts.items()}
            layers = {"self_attn.out_proj": block.attn.out_proj, "mlp.fc1": block.mlp.c_fc, "mlp.fc2": block.mlp.c_proj}
            layers |= {"layer_norm1": block.ln_1, "layer_norm2": block.ln_2}
            named |= {name: getattr(layer, kind_of) for name, layer in layers.items()}
            weights |= {f"encoder.layers.{i}.{name}.{kind_of}": value for name, value in named.items()}
    twin = kind(config).eval()
    twin.load_state_dict({key: weights[key.removeprefix("text_model.")] for key in twin.state_dict()})
    return twin


def clip_tokenizer(pad, length=77):
    """CLIP's vocabulary in transformers' tokenizer."""
    own = open_clip.SimpleTokenizer()
    vocabulary = {word: index for word, index in own.encoder.items() if index < END - 1}
    vocabulary |= {"<|startoftext|>": END - 1, "<|endoftext|>": END}
    return transformers.CLIPTokenizer(
        vocab=vocabulary, merges=list(own.bpe_ranks), pad_token=pad, model_max_length=length
    )


def word_tokenizer(**options):
    """It tells upper case from lower, and gives no attention mask, as SigLIP 2's does."""
    words = "<pad> <unk> a photo of two dogs on red sofa is blue </s>".split()
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 12)])
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>", "model_input_names": ["input_ids"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special | options)


def saved(folder, model, *others):
    """Saves a transformers model and its processors, and returns the model."""
    model.eval().requires_grad_(False)
    for parameter in model.parameters():  # biases and norms start as 0 or 1, which would hide a mistake
        parameter += 0.1 * torch.randn_like(parameter)
    for part in (model, *others):
        part.save_pretrained(folder)
    return model


def diffusion(folder, width, scheduler, pooled=None):
    """Saves a UNet, an autoencoder and a scheduler. With `pooled`, the UNet is SDXL's kind."""
    xl = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4} if pooled else {}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=width,
        attention_head_dim=2,
        norm_num_groups=2,
        projection_class_embeddings_input_dim=pooled and pooled + 24,
        **xl,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, sample_size=16, **blocks)
    parts = {"unet": unet.eval(), "vae": vae.eval(), "scheduler": scheduler}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return parts
