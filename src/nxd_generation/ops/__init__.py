"""What graphs are written in: the operations that a back end may replace, and the records that they take."""

from .attention import AttentionParams, NewTokens, RelativeBias
from .base import ChipOps, HostOps, Ops
from .placement import ALIGNMENT, Placement, SlotCopy
from .recurrence import ScanInputs
from .runs import Runs
from .tensors import MASKED, at_least, constant, fill, softplus, zeros

__all__ = [
    "ALIGNMENT",
    "MASKED",
    "AttentionParams",
    "ChipOps",
    "HostOps",
    "NewTokens",
    "Ops",
    "Placement",
    "RelativeBias",
    "Runs",
    "ScanInputs",
    "SlotCopy",
    "at_least",
    "constant",
    "fill",
    "softplus",
    "zeros",
]
