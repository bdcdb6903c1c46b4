"""Noise, the front that applies it, offsets, and when to stop drawing."""
