"""From a back end's name to its class. Only the chosen one is imported."""

import importlib

from ..messages import check_choice, logger
from .base import Backend

_BACKENDS = {
    "cpu": (".cpu.backend", "CpuBackend"),
    "eager": (".eager", "EagerBackend"),
    "xla": (".xla.backend", "XlaBackend"),
}


def select_backend(name: str) -> type[Backend]:
    check_choice("backend", name, ("auto", *_BACKENDS))
    if name == "auto":
        name = "cpu"
        logger.warning("No Neuron device found: using the `cpu` back end.")
    module, backend = _BACKENDS[name]
    return getattr(importlib.import_module(module, __package__), backend)
