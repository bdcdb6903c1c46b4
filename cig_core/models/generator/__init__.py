"""The latent diffusion pipelines that draw pseudo-targets."""
