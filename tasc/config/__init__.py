"""The TOML file that declares a runtime."""

from tasc.config.file import Config, load

__all__ = ["Config", "load"]
