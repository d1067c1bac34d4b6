"""Everything that is fixed when a model compiles. Request settings are arguments of generate()."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from .messages import check_choice, check_integer, suggest

CONFIG_FILE = "neuron_config.json"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
TARGETS = ("inf2", "trn1", "trn1n", "trn2", "trn2u")
QUANTIZATIONS = ("int8", "int4")
COMPUTE_DTYPES = ("bfloat16", "int8")
KV_CACHE_DTYPES = ("bfloat16", "float16", "int8")
MAX_LORAS = 256
MAX_LORA_RANK = 512
MAX_IMAGES = 256
MAX_PATCHES = 2**16

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Fields that take another's value unless they are set.
_FOLLOWERS = {
    "max_batch_size": "batch_size",
    "max_context_length": "sequence_length",
    "n_active_tokens": "sequence_length",
    "local_ranks_size": "tp_degree",
}
_MINIMUM = {
    "batch_size": 1,
    "sequence_length": 2,
    "tp_degree": 1,
    "max_topk": 1,
    "speculation_length": 0,
    "prefill_chunk_size": 0,
    "max_loras": 0,
    "max_lora_rank": 1,
}
# optimum-neuron's fields that have no use here, with what to do instead.
_REFUSED = {
    "max_batch_size": "set `batch_size`, and `batch_buckets` for smaller graphs",
    "n_active_tokens": "set `prefill_buckets` for the widths of the prefill graphs",
    "local_ranks_size": "one host drives all `tp_degree` ranks",
    "start_rank_id": "choose the cores with NEURON_RT_VISIBLE_CORES",
    "pp_degree": "split the model with `tp_degree`",
    "ep_degree": "split the model with `tp_degree`",
    "fused_qkv": "projections stay as the checkpoint has them",
    "capacity_factor": "no token is ever dropped",
    "glu_mlp": "the checkpoint decides the kind of MLP",
}

# In optimum-neuron's own configs, these describe its graphs and files and say nothing about the model.
_OPTIMUM_ONLY = (
    "_serialized_key",
    "optimum_neuron_version",
    "neuronxcc_version",
    "fused_qkv",
    "n_active_tokens",
    "capacity_factor",
    "glu_mlp",
    "image_size",
    "image_seq_len",
)


class _Followed(int):
    """A value copied from another field. The mark lets `dataclasses.replace` copy it afresh."""


@dataclass(frozen=True, kw_only=True)
class NxDNeuronConfig:
    """The shapes of a compiled model, under optimum-neuron's names. See docs/compiling.md for each field.

    It is frozen; `dataclasses.replace(config, batch_size=4)` makes a changed copy.
    """

    checkpoint_id: str | None = None
    checkpoint_revision: str | None = None
    batch_size: int = 1
    sequence_length: int = 128
    max_context_length: int | None = None
    max_encoder_length: int | None = None
    max_num_images: int | None = None
    tp_degree: int = 1
    torch_dtype: Any = torch.bfloat16
    quantization: str | None = None
    draft_quantization: str | None = None
    compute_dtype: Any = None
    kv_cache_dtype: Any = None
    target: str | None = None
    on_device_sampling: bool = False
    async_mode: bool = False
    max_topk: int = 256
    speculation_length: int = 0
    assistant_early_exit: int | None = None
    max_loras: int = 0
    max_lora_rank: int = 16
    token_masks: bool = False
    prompt_scoring: bool = False
    inputs_embeds: bool = False
    embeddings: bool = False
    output_hidden_states: bool = False
    output_attentions: bool = False
    allow_unlisted_family: bool = False
    output_logits: bool = False
    continuous_batching: bool = False
    padding_side: str = "right"
    prefill_chunk_size: int = 0
    prefill_buckets: Sequence[int] | None = None
    cache_buckets: Sequence[int] | None = None
    batch_buckets: Sequence[int] | None = None
    encoder_buckets: Sequence[int] | None = None
    vision_buckets: Sequence[int] | None = None
    compiler_args: str | None = None
    optimize_weight_layout: bool | None = None

    # optimum-neuron's, accepted at their defaults only.
    max_batch_size: int | None = None
    n_active_tokens: int | None = None
    local_ranks_size: int | None = None
    start_rank_id: int = 0
    pp_degree: int = 1
    ep_degree: int = 1
    fused_qkv: bool = False
    capacity_factor: float | None = None
    glu_mlp: bool = True

    def __post_init__(self) -> None:
        for name, low in _MINIMUM.items():
            check_integer(name, getattr(self, name), low)
            self._set(name, int(getattr(self, name)))
        for name, leader in _FOLLOWERS.items():
            if getattr(self, name) is None or isinstance(getattr(self, name), _Followed):
                self._set(name, _Followed(getattr(self, leader)))
        self._set("torch_dtype", parse_dtype(self.torch_dtype))
        for name in ("compute_dtype", "kv_cache_dtype"):
            dtype = getattr(self, name)
            self._set(name, None if dtype in (None, "auto") else _full_name(dtype))  # "auto" is vLLM's default
        if isinstance(self.target, str):
            self._set("target", ec2_name(self.target))
        self._check_choices()
        self._check_combinations()
        self._sort_buckets("prefill_buckets", self.sequence_length)
        self._sort_buckets("cache_buckets", self.sequence_length)
        self._sort_buckets("batch_buckets", self.batch_size)
        self._sort_buckets("encoder_buckets", self.max_encoder_length or math.inf)
        self._sort_buckets("vision_buckets", MAX_PATCHES)
        self._refuse_unused_fields()

    def _check_choices(self) -> None:
        for field in fields(self):
            if field.type is bool:
                check_choice(field.name, getattr(self, field.name), (True, False))
        check_choice("quantization", self.quantization, (None, *QUANTIZATIONS))
        check_choice("draft_quantization", self.draft_quantization, (None, *QUANTIZATIONS))
        check_choice("compute_dtype", self.compute_dtype, (None, *COMPUTE_DTYPES))
        check_choice("kv_cache_dtype", self.kv_cache_dtype, (None, *KV_CACHE_DTYPES))
        check_choice("padding_side", self.padding_side, ("left", "right"))
        check_choice("optimize_weight_layout", self.optimize_weight_layout, (None, True, False))
        if self.target is not None:
            check_choice("target", str(self.target).split(".")[0], TARGETS)
        if not isinstance(self.compiler_args, str | None):
            raise ValueError(f"`compiler_args` must be one string of flags; got {self.compiler_args!r}.")

    def _check_combinations(self) -> None:
        check_integer("max_context_length", self.max_context_length, 1, self.sequence_length)
        if self.max_encoder_length is not None:
            check_integer("max_encoder_length", self.max_encoder_length, 1)
        if self.max_num_images is not None:
            check_integer("max_num_images", self.max_num_images, 0, MAX_IMAGES)
        if self.speculation_length:
            check_integer("speculation_length", self.speculation_length, 2, self.sequence_length - 1)
        if self.assistant_early_exit is not None:
            check_integer("assistant_early_exit", self.assistant_early_exit, 1)
            if not self.speculation_length:
                raise ValueError("`assistant_early_exit` needs a `speculation_length` too, such as 5.")
        check_integer("max_loras", self.max_loras, 0, MAX_LORAS)
        check_integer("max_lora_rank", self.max_lora_rank, 1, MAX_LORA_RANK)
        if self.max_loras and self.optimize_weight_layout:
            raise ValueError(
                "`optimize_weight_layout` cannot be used with `max_loras`: the compiler would rearrange the tables "
                "that adapters are written to. Leave it out."
            )
        if self.compute_dtype == "int8" and not self.quantization:
            raise ValueError('`compute_dtype="int8"` needs quantised weights. Set `quantization` to "int8" or "int4".')
        if self.async_mode and not self.on_device_sampling:
            raise ValueError(
                "`async_mode` needs `on_device_sampling=True`: a step starts before the host sees a token."
            )
        if self.prefill_chunk_size and self.prefill_buckets is not None:
            raise ValueError(
                "Set `prefill_chunk_size` or `prefill_buckets`, not both: the largest bucket is the chunk."
            )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _sort_buckets(self, name: str, limit: float) -> None:
        buckets = getattr(self, name)
        if buckets is None:
            return
        if not isinstance(buckets, list | tuple | range) or not buckets:
            raise ValueError(f"`{name}` must be a list of sizes, or None for the default; got {buckets!r}.")
        for size in buckets:
            check_integer(name, size, 1, limit)
        self._set(name, tuple(sorted({int(size) for size in buckets})))

    def _refuse_unused_fields(self) -> None:
        for name, instead in _REFUSED.items():
            default = getattr(self, _FOLLOWERS[name]) if name in _FOLLOWERS else getattr(type(self), name)
            if getattr(self, name) != default:
                raise ValueError(f"`{name}={getattr(self, name)!r}` is not supported; leave it out: {instead}.")

    def to_dict(self) -> dict[str, Any]:
        """The values of neuron_config.json."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _REFUSED}
        values["torch_dtype"] = dtype_name(self.torch_dtype)
        return {name: None if isinstance(value, _Followed) else value for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "NxDNeuronConfig":
        """The config with the values of a neuron_config.json, ours or optimum-neuron's."""
        if "_serialized_key" in values:
            values = {name: value for name, value in values.items() if name not in _OPTIMUM_ONLY}
            # It writes out the fields that follow others.
            values |= {name: None for name, other in _FOLLOWERS.items() if values.get(name) == values.get(other)}
        known = [field.name for field in fields(cls)]
        for name in values:
            if name not in known:
                raise ValueError(f"`{name}` is not a field of NxDNeuronConfig.{suggest(name, known)}")
        return cls(**values)

    @classmethod
    def convert(cls, config: Any) -> "NxDNeuronConfig":
        """`config` itself, or the equivalent of optimum-neuron's class of the same name."""
        if isinstance(config, cls):
            return config
        if type(config).__name__ != cls.__name__:
            raise TypeError(f"`neuron_config` must be a NxDNeuronConfig; got {type(config).__name__}.")
        return cls.from_dict({"_serialized_key": cls.__name__, **vars(config)})

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / CONFIG_FILE).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> "NxDNeuronConfig":
        path = Path(folder) / CONFIG_FILE
        values = read_json(path)
        try:
            return cls.from_dict(values)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def parse_dtype(dtype: Any) -> torch.dtype:
    """A supported type, from itself or a name such as "bfloat16" or "bf16"."""
    name = _full_name(dtype)
    check_choice("torch_dtype", name, DTYPES)
    return DTYPES[name]


def _full_name(dtype: Any) -> str:
    name = dtype_name(dtype)
    return _DTYPE_ALIASES.get(name, name)


def ec2_name(instance_type: str) -> str:
    """The name without SageMaker's prefix: inf2.xlarge for ml.inf2.xlarge."""
    return instance_type.removeprefix("ml.")


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that a person may have edited: a byte-order mark and UTF-16 are fine."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return values
