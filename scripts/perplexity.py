"""What int8 weights cost: perplexity on the start of Python's own language reference, which every installation has."""

import sys
from pydoc_data.topics import topics

from nxd_generation import NeuronModelForCausalLM

WINDOWS, LENGTH = 4, 512

for quantization in (None, "int8"):
    fields = {"sequence_length": LENGTH, "prompt_scoring": True, "quantization": quantization}
    config = NeuronModelForCausalLM.get_neuron_config(sys.argv[1], **fields)
    model = NeuronModelForCausalLM.from_pretrained(sys.argv[1], config)
    ids = model.tokenizer("\n".join(topics.values())[:20000], return_tensors="pt", verbose=False).input_ids
    logprobs = model.score(ids[0, : WINDOWS * LENGTH].reshape(WINDOWS, LENGTH))[:, 1:]
    print(f"{quantization or 'unquantised'}: {(-logprobs.mean()).exp():.3f}")
    del model
