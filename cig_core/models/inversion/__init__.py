"""Textual inversion: an image becomes one word of a prompt."""
