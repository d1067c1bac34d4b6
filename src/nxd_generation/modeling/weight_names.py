"""The names under which checkpoints store the same weights."""

from collections.abc import Collection, Iterable

from .families import Family

HEAD = "lm_head.weight"
LOGITS_BIAS = "final_logits_bias"  # BART's, which is all zeros where a checkpoint leaves it out

_HEAD_KEYS = (HEAD, "embed_out.weight", "proj_out.weight", f"language_model.{HEAD}")
# Some checkpoints, GPT-2's among them, were saved from the model without its head.
_BASE_PREFIXES = ("model.", "transformer.", "gpt_neox.")
# Where a checkpoint that also sees and hears keeps its text model.
_TEXT_MODEL_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.")
_TOWER_PREFIXES = ("vision_model.", "connector.", "vision_tower.", "multi_modal_projector.", "visual.")
# Constants that older checkpoints hold, and a tied head.
_NOT_WEIGHTS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", HEAD)
_DRAFT_PREFIX = "mtp."  # Qwen's hybrids ship a draft layer, which transformers leaves out too
_NAMES_SHOWN = 3


def text_model_keys(keys: Collection[str], family: Family) -> dict[str, str]:
    """The checkpoint's key for each weight of its text model, by the name that a model of text alone gives it."""
    head_key = next((key for key in _HEAD_KEYS if key in keys), None)
    head = {HEAD: head_key} if head_key else {}
    for prefix in _TEXT_MODEL_PREFIXES:
        inside = {"model." + key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
        if inside:
            return inside | head
    aliases = [key for alias in family.embedding_aliases for key in spellings(f"{alias}.weight") if key in keys]
    embedding = {f"{family.embedding}.weight": aliases[0]} if aliases else {}
    others = {*_HEAD_KEYS, *aliases, *tower_keys(keys).values()}
    return embedding | {key: key for key in keys if key not in others} | head


def tower_keys(keys: Collection[str]) -> dict[str, str]:
    """The same for the weights of its vision tower."""
    names = {key.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower."): key for key in keys}
    return {name: key for name, key in names.items() if name.startswith(_TOWER_PREFIXES)}


def spellings(name: str) -> list[str]:
    """The names that a checkpoint may have for this weight."""
    return [name, *(name.removeprefix(prefix) for prefix in _BASE_PREFIXES)]


def describe_unused(stored: Iterable[str], used: Collection[str]) -> str:
    """The stored weights that are not used, as a short list for a message. Empty if there are none."""
    known = {spelling for name in used for spelling in spellings(name)}
    names = [name for name in stored if name not in known and not name.endswith(_NOT_WEIGHTS)]
    names = [name for name in names if not name.startswith(_DRAFT_PREFIX)]
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown
