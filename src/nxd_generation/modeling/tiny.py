"""The configs of the tiny random models that `testing` builds, by `model_type`."""

from typing import Any

VOCAB = 301  # odd, and wider than one block of the draw
_LLAMA: dict[str, Any] = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 6.0,
}
# transformers' own experts need widths that are multiples of 4.
_EXPERTS = {"intermediate_size": 36, "num_local_experts": 4, "num_experts_per_tok": 2}
# Two value heads share each key head, and three key heads do not split evenly between two ranks.
_DELTA_NET = _LLAMA | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 25,
}
# Each has its family's unusual features turned on.
DECODERS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "granite": _LLAMA | {"attention_multiplier": 0.3, "embedding_multiplier": 2.0, "logits_scaling": 0.5},
    "mistral": _LLAMA | {"sliding_window": 8},
    "ministral": _LLAMA | _ALTERNATING,
    "qwen2": _LLAMA | _WINDOWED,
    "qwen3": _LLAMA | _WINDOWED | {"head_dim": 16},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
    "phi3": _LLAMA | {"sliding_window": 8, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 256},
    "olmo2": _LLAMA | {"num_key_value_heads": 1},
    "mixtral": _LLAMA | _EXPERTS | {"sliding_window": 8},
    "qwen3_moe": _LLAMA
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "mlp_only_layers": [0]},
    "gpt_oss": _LLAMA | _EXPERTS | _ALTERNATING | {"max_position_embeddings": 131072},
    "gemma2": _LLAMA
    | _ALTERNATING
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _LLAMA
    | _ALTERNATING
    | {"query_pre_attn_scalar": 50, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma4_text": _GEMMA_4
    | {
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4_unified_text": _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "max_position_embeddings": 256,
        "rotary_pct": 0.5,
        "rotary_emb_base": 500,
    },
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "granitemoehybrid": _LLAMA
    | _EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 25,
        "mamba_n_heads": 3,
        "mamba_d_state": 10,
        "mamba_proj_bias": True,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.5,
    },
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 5, "conv_bias": True},
}
_BART: dict[str, Any] = {
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 70,
    "decoder_ffn_dim": 50,
    "decoder_start_token_id": 2,
    "pad_token_id": 0,
}
ENCODER_DECODERS: dict[str, dict[str, Any]] = {
    "t5": {
        "d_model": 48,
        "d_kv": 8,
        "d_ff": 70,
        "num_layers": 3,
        "num_decoder_layers": 2,
        "num_heads": 3,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 12,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    },
    "bart": _BART | {"max_position_embeddings": 64, "scale_embedding": True, "forced_eos_token_id": None},
    # Its window is one second.
    "whisper": _BART
    | {"num_mel_bins": 10, "max_source_positions": 50, "max_target_positions": 64, "begin_suppress_tokens": None},
}
_SIGLIP = {"hidden_size": 24, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 3}
_IDEFICS = {
    "text_config": _LLAMA | {"model_type": "llama"},
    "vision_config": _SIGLIP | {"image_size": 18, "patch_size": 3},
    "scale_factor": 2,
}
_QWEN_TOWER = {"depth": 3, "num_heads": 3, "patch_size": 2}
_QWEN_3_TOWER = _QWEN_TOWER | {
    "hidden_size": 24,
    "intermediate_size": 30,
    "out_hidden_size": 48,
    "num_position_embeddings": 16,
}
_QWEN_2_TEXT = _LLAMA | {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]}}
_DEEP_TOWER = _QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_QWEN_3_TEXT = _LLAMA | {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True},
}
_QWEN_3_5_AXES = {
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_QWEN_MARKS = {"vision_start_token_id": VOCAB - 2, "vision_end_token_id": VOCAB - 3, "video_token_id": VOCAB}
# The last token of the vocabulary stands for images.
WITH_TOWER: dict[str, dict[str, Any]] = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": {
        "text_config": DECODERS["gemma3_text"] | {"sliding_window": 12},
        "vision_config": _SIGLIP | {"image_size": 18, "patch_size": 3, "vision_use_head": False},
        "mm_tokens_per_image": 9,
    },
    "qwen2_vl": _QWEN_MARKS
    | {"text_config": _QWEN_2_TEXT, "vision_config": _QWEN_TOWER | {"embed_dim": 24, "hidden_size": 48}},
    "qwen2_5_vl": _QWEN_MARKS
    | {
        "text_config": _QWEN_2_TEXT,
        "vision_config": _QWEN_TOWER
        | {
            "hidden_size": 24,
            "intermediate_size": 30,
            "out_hidden_size": 48,
            "window_size": 8,
            "fullatt_block_indexes": [1],
        },
    },
    "qwen3_vl": _QWEN_MARKS | {"text_config": _QWEN_3_TEXT, "vision_config": _DEEP_TOWER},
    "qwen3_vl_moe": _QWEN_MARKS
    | {
        "text_config": _QWEN_3_TEXT | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
        "vision_config": _DEEP_TOWER,
    },
    "qwen3_5": _QWEN_MARKS | {"text_config": _DELTA_NET | _QWEN_3_5_AXES, "vision_config": _QWEN_3_TOWER},
    "qwen3_5_moe": _QWEN_MARKS
    | {"text_config": _DELTA_NET | _SHARED_EXPERT | _QWEN_3_5_AXES, "vision_config": _QWEN_3_TOWER},
}
