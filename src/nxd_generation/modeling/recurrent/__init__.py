"""The layers of hybrid models that carry a state from token to token, in place of attending to a cache."""

from .delta_net import DeltaNet, InterleavedDeltaNet
from .mamba import Mamba
from .mixer import Mixer, Place, Scan
from .short_conv import ShortConv
from .state import SavedPositions, Snapshots

MIXERS: dict[str, type[Mixer]] = {
    "granitemoehybrid": Mamba,
    "lfm2": ShortConv,
    "qwen3_5_moe_text": DeltaNet,
    "qwen3_5_text": DeltaNet,
    "qwen3_next": InterleavedDeltaNet,
}

__all__ = ["MIXERS", "Mixer", "Place", "SavedPositions", "Scan", "Snapshots"]
