"""EAGLE-3 (Li et al. 2025): a draft of one layer, which reads hidden states from inside its target. Lossless."""

from .config import check_head, is_eagle_head
from .head import EagleHead

__all__ = ["EagleHead", "check_head", "is_eagle_head"]
