"""Encoders, composers, inversion, the generator, denoisers and students."""
