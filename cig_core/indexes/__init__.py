"""Where the gallery's vectors are kept and searched."""
