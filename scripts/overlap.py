"""What `async_mode` hides, on the `xla` back end, whose calls return before they finish. Needs the `xla` extra."""

import statistics
import time

import torch

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig, testing

STEPS, RUNS, ROWS = 100, 9, 32
SHAPES = {"batch_size": ROWS, "sequence_length": 256, "prefill_buckets": [16], "max_topk": 32, "torch_dtype": "float32"}


class SlowStreamer:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def put(self, tokens: torch.Tensor) -> None:
        time.sleep(self.seconds)

    def end(self) -> None:
        pass


source, ids = testing.tiny_model(max_position_embeddings=256), torch.randint(301, (ROWS, 16))
models = {
    mode: NeuronModelForCausalLM.from_model(
        source, NxDNeuronConfig(on_device_sampling=True, async_mode=mode, **SHAPES), "xla"
    )
    for mode in (False, True)
}
options = {"max_new_tokens": STEPS + 1, "do_sample": True, "top_k": 20, "return_dict_in_generate": True}
for streamer in (None, SlowStreamer(0.005)):
    times = {mode: [] for mode in models}
    for mode in [*models] * RUNS:
        stats = models[mode].generate(ids, streamer=streamer, **options).stats
        times[mode].append(1000 * (stats.total_seconds - stats.prefill_seconds) / STEPS)
    figures = ", ".join(f"{statistics.median(each):.2f} ms with async_mode={mode}" for mode, each in times.items())
    print(f"{'a 5 ms' if streamer else 'no'} streamer: {figures}")
