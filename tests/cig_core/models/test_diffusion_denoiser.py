"""Which diffusers folders may stand in front of a retriever."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from cig_core.errors import InputError
from cig_core.models.denoisers import load_denoiser

CPU = torch.device("cpu")


def unet(sample_size=8, **options):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.UNet2DModel(sample_size, **blocks, **sizes, **options)


def saved(folder, network):
    diffusers.DDPMPipeline(network, diffusers.DDPMScheduler()).save_pretrained(folder)
    return f"diffusers:{folder}"


@pytest.mark.parametrize("sample_size", [[8, 8], [4, 8], None])
def test_a_sample_size_in_any_form(tmp_path, sample_size):
    images = torch.rand(2, 3, 8, 8)
    plain, other = (load_denoiser(saved(tmp_path / str(i), unet(size)), CPU) for i, size in enumerate((8, sample_size)))
    assert torch.equal(other(images, 0.25), plain(images, 0.25))


def test_a_latent_model_is_refused(tmp_path):
    autoencoder = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2)
    diffusers.LDMPipeline(autoencoder, unet(), diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="also has vqvae"):
        load_denoiser(f"diffusers:{tmp_path}", CPU)


def test_a_class_conditional_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="not an unconditional"):
        load_denoiser(saved(tmp_path, unet(num_class_embeds=3)), CPU)


def test_missing_weights_are_refused(tmp_path):
    name, file = saved(tmp_path, unet()), tmp_path / "unet" / "diffusion_pytorch_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if key != "conv_in.bias"}, file)
    with pytest.raises(InputError, match=r"no weights for conv_in\.bias"):
        load_denoiser(name, CPU)
