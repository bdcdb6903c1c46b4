"""Judges a stored run against rules."""
