"""The host's time in a decode step outside the graph, on a model so small that nothing hides it.

A graph that reads a long cache also pushes the host's own data out of the CPU's caches. With a sliding window it reads
the same at any length, which leaves only what the host itself does.
"""

import itertools
import statistics

import torch

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig, testing

STEPS, RUNS = 100, 11

config = NxDNeuronConfig(batch_size=32, sequence_length=2200, torch_dtype="float32", on_device_sampling=True)
for window in (None, 128):
    source = testing.tiny_model("mistral", max_position_embeddings=4096, sliding_window=window)
    model = NeuronModelForCausalLM.from_model(source, config, "cpu")
    for rows, sampled in itertools.product((1, 32), (False, True)):
        times = {200: [], 2000: []}
        for length in [*times] * RUNS:
            ids = torch.randint(301, (rows, length))
            stats = model.generate(ids, max_new_tokens=STEPS + 1, do_sample=sampled, return_dict_in_generate=True).stats
            times[length].append(1000 * (stats.decode_seconds - stats.decode_graph_seconds) / STEPS)
        figures = ", ".join(f"{statistics.median(each):.3f} ms at {length} tokens" for length, each in times.items())
        print(f"window {window}, batch {rows}, {'sampled' if sampled else 'greedy'}: {figures}")
