"""What a runtime is to run, as a TOML file and decorators declare it."""
