"""Ways to combine an image and a text into one query vector."""
