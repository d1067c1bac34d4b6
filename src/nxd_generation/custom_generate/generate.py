"""transformers loads this file for `custom_generate=nxd_generation.CUSTOM_GENERATE`."""

from nxd_generation.generation.custom import generate

__all__ = ["generate"]
