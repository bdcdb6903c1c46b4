"""Settings, from flags and audit.toml."""
