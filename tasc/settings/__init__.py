"""Reading and checking settings, whether they come from code or from TOML."""
