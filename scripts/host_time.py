"""The host's time in a decode step outside the graph, on a model so small that nothing hides it."""

import statistics

import torch

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig, testing

STEPS = 100

config = NxDNeuronConfig(batch_size=32, sequence_length=2200, torch_dtype="float32", on_device_sampling=True)
model = NeuronModelForCausalLM.from_model(testing.tiny_model(max_position_embeddings=4096), config, "cpu")
for rows in (1, 32):
    for sampled in (False, True):
        times = {200: [], 2000: []}
        for length in [*times] * 5:
            ids = torch.randint(301, (rows, length))
            stats = model.generate(ids, max_new_tokens=STEPS + 1, do_sample=sampled, return_dict_in_generate=True).stats
            times[length].append(1000 * (stats.decode_seconds - stats.decode_graph_seconds) / STEPS)
        figures = ", ".join(f"{statistics.median(each):.3f} ms at {length} tokens" for length, each in times.items())
        print(f"batch {rows}, {'sampled' if sampled else 'greedy'}: {figures}")
