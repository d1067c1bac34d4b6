"""What a head's config says, and whether that fits a target.

It is a Llama or Qwen3 config of one layer, with the fields in `DEFAULTS`. loading/eagle.py makes it.
"""

from typing import Any

from transformers import PretrainedConfig

DEFAULTS: dict[str, Any] = {
    "draft_vocab_size": None,  # how many of the target's tokens it can draft
    "target_hidden_size": None,
    "eagle_aux_hidden_state_layer_ids": None,  # see `tapped_layers`
    "norm_before_fc": False,  # one norm over the joined states
    "fc_norm": False,  # one norm for each of them
    "norm_before_residual": False,
    "norm_output": False,  # the next step gets the output after the last norm
    "has_embeddings": False,  # or else it looks tokens up in the target's table
    "is_settled": False,  # the weights were checked, and `has_embeddings` is no longer a guess; so in a saved model
}
NOT_ALONE = (
    "is an EAGLE-3 head, which reads a target's hidden states and cannot run apart from it. "
    "Pass its name or folder as `draft_model` when you compile the target."
)
_CURE = "Use the head that was trained for this model."


def is_eagle_head(config: Any) -> bool:
    return getattr(config, "draft_vocab_size", None) is not None


def tapped_layers(config: PretrainedConfig, target: PretrainedConfig) -> list[int]:
    """The target's layers whose inputs the head reads. One past the last stands for that layer's output."""
    depth = target.num_hidden_layers
    return sorted(config.eagle_aux_hidden_state_layer_ids or []) or [2, depth // 2, depth - 3]


def attention_window(config: PretrainedConfig) -> int:
    """Or 0, if it sees all positions."""
    layer_types = getattr(config, "layer_types", None)
    is_sliding = "sliding_attention" in layer_types if layer_types else getattr(config, "use_sliding_window", False)
    return (is_sliding and getattr(config, "sliding_window", 0)) or 0


def check_head(config: PretrainedConfig, target: PretrainedConfig) -> None:
    """Raise unless it could have been trained for this target."""
    sizes = {
        "hidden size": (config.target_hidden_size, target.hidden_size),
        "vocabulary": (config.vocab_size, target.vocab_size),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found:
            raise ValueError(
                f"The EAGLE-3 head was made for another target: it expects a {name} of {wanted}, and this one has "
                f"{found}. {_CURE}"
            )
    layers = tapped_layers(config, target)
    if layers != sorted(set(layers)) or layers[-1] > target.num_hidden_layers:
        raise ValueError(
            f"The EAGLE-3 head reads the layers {layers} (`eagle_aux_hidden_state_layer_ids`), which do not fit a "
            f"target of {target.num_hidden_layers} layers. {_CURE}"
        )
