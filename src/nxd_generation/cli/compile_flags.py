"""The flags that say how to compile a model, which every command takes. They are spelt as optimum-cli spells them."""

import argparse
from collections.abc import Collection, Mapping
from typing import Any

from .flags import YES_OR_NO, Flag, add_flags

BACKEND_FLAG = Flag(
    "backend",
    "where the graphs run; auto is neuron if there is a device, else cpu",
    choices=("auto", "neuron", "xla", "cpu", "eager"),
    default="auto",
)
# Each sets the field of NxDNeuronConfig that its `dest` names.
CONFIG_FLAGS = (
    Flag(
        "instance_type",
        "inf2, trn1 or trn2, or a type such as inf2.xlarge or ml.inf2.xlarge",
        "this machine's, if it has Neuron",
        dest="target",
        metavar="TYPE",
    ),
    Flag(
        "tensor_parallel_size",
        "cores or processes to split the model over",
        "all the instance's NeuronCores, else 1",
        alias="--num_cores",
        dest="tp_degree",
        type=int,
        metavar="N",
    ),
    Flag("batch_size", "slots, which is how many sequences run at a time", 1, type=int, metavar="N"),
    Flag("sequence_length", "tokens in a slot: prompt plus answer", "the model's, up to 4096", type=int, metavar="N"),
    Flag("max_encoder_length", "tokens that an encoder reads", "the model's; 512 for T5", type=int, metavar="N"),
    Flag("max_num_images", "pictures in a prompt; 0 for text alone", "16 with a vision tower", type=int, metavar="N"),
    Flag("torch_dtype", "float32, bfloat16 or float16", "the checkpoint's", metavar="TYPE"),
    Flag("quantization", "smaller weights, which is lossy", "none", choices=("int8", "int4")),
    Flag("draft_quantization", "the same for --draft_model alone, which is lossless", "none", choices=("int8", "int4")),
    Flag(
        "compute_dtype", "on cpu, faster lossy products: bfloat16, or int8 with --quantization", "none", metavar="TYPE"
    ),
    Flag("kv_cache_dtype", "a smaller, lossy cache: bfloat16, float16, or on cpu int8", "none", metavar="TYPE"),
    Flag("on_device_sampling", "sample inside the graph", True, action=YES_OR_NO),
    Flag("async_mode", "launch a step before reading the last one", False, action=YES_OR_NO),
    Flag("speculation_length", "tokens that a round verifies", "5 with a draft, else 0", type=int, metavar="N"),
    Flag("assistant_early_exit", "draft with the model's own first N layers", "none", type=int, metavar="N"),
    Flag(
        "max_loras", "different adapters that can run at once", "0, or what --lora_modules needs", type=int, metavar="N"
    ),
    Flag("max_lora_rank", "the highest rank that they may have", "16, or theirs", type=int, metavar="N"),
    Flag("token_masks", "apply JSON schemas and logit_bias inside the graph", False, action=YES_OR_NO),
    Flag("prompt_scoring", "add a graph that scores given text", False, action=YES_OR_NO),
    Flag("inputs_embeds", "add a graph that takes embeddings in place of tokens", False, action=YES_OR_NO),
    Flag("embeddings", "add a graph that embeds texts", "yes for a sentence-transformers model", action=YES_OR_NO),
    Flag("output_hidden_states", "let generate() return hidden states", False, action=YES_OR_NO),
    Flag("output_attentions", "let generate() return attention weights", False, action=YES_OR_NO),
    Flag("allow_unlisted_family", "run an unlisted architecture if it matches transformers", False, action=YES_OR_NO),
    Flag("max_topk", "how many tokens the graph ranks when it samples", 256, type=int, metavar="N"),
    Flag("prefill_buckets", "widths of the prefill graphs", "by back end", type=int, nargs="+", metavar="N"),
    Flag("cache_buckets", "cache lengths that graphs read", "by back end", type=int, nargs="+", metavar="N"),
    Flag("batch_buckets", "row counts of the decode graphs", "by back end", type=int, nargs="+", metavar="N"),
    Flag("encoder_buckets", "widths of an encoder's graphs", "by back end", type=int, nargs="+", metavar="N"),
    Flag("vision_buckets", "patches in Qwen's vision graphs", "by back end", type=int, nargs="+", metavar="N"),
    Flag("compiler_args", "on Neuron, more flags for neuronx-cc, written --compiler_args='...'", metavar="FLAGS"),
    Flag(
        "optimize_weight_layout",
        "on Neuron, let the compiler lay out the weights",
        "except on Trn2, with an encoder, a vision tower or --max_loras",
        action=YES_OR_NO,
    ),
)
SOURCE_FLAGS = (
    Flag("draft_model", "a smaller model or an EAGLE-3 head to fuse in, for speculative decoding", metavar="MODEL"),
    Flag("revision", "a branch, tag or commit on the Hub", "main", metavar="NAME"),
    Flag("cache_dir", "where Hub downloads go", "Hugging Face's cache", metavar="FOLDER"),
)
ALLOW_COMPILE_FLAG = Flag(
    "allow_compile", "compile if need be; otherwise MODEL must be saved and load as it is", True, action=YES_OR_NO
)

# For the commands that only turn text into text: the graphs that they would never run, with the reason.
UNUSED_GRAPHS = {
    "prompt_scoring": "it never runs the graph that scores text",
    "inputs_embeds": "it never runs the graph that takes embeddings",
    "embeddings": "it never runs the graph that embeds texts",
    "output_hidden_states": "it never reads hidden states",
    "output_attentions": "it never reads attention weights",
}


def add_compile_flags(
    parser: argparse.ArgumentParser,
    defaults: Mapping[str, Any] | None = None,
    hidden: Collection[str] = (),
    loads: bool = False,
) -> None:
    """A command that `loads` its model can also be told not to compile."""
    group = parser.add_argument_group("compiling", "The defaults are for a checkpoint. A saved model keeps its own.")
    add_flags(group, (BACKEND_FLAG, *CONFIG_FLAGS, *SOURCE_FLAGS), defaults, hidden)
    if loads:
        add_flags(group, [ALLOW_COMPILE_FLAG])
