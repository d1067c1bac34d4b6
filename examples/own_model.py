"""generate() on a model of your own: a one-layer transformer with a static cache, in plain PyTorch."""

import torch
from torch import nn

from nxd_generation import NxDGenerationMixin, NxDNeuronConfig


class OneLayerModel(NxDGenerationMixin, nn.Module):
    def __init__(self, neuron_config, vocab_size=100, width=32):
        super().__init__()
        self.neuron_config = neuron_config
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(neuron_config.sequence_length, width)
        self.query, self.head = nn.Linear(width, width), nn.Linear(width, vocab_size)
        self.register_buffer("cache", torch.zeros(neuron_config.batch_size, neuron_config.sequence_length, width))

    def forward(self, input_ids, position_ids, seq_ids, attention_mask):
        """Prefill gets padded prompts, and decode one token a row. Returns logits (batch, length, vocabulary)."""
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        real = torch.ones_like(input_ids) if self.kv_cache_populated else attention_mask
        rows, columns = real.nonzero(as_tuple=True)
        self.cache[seq_ids[rows], position_ids[rows, columns]] = hidden[rows, columns]

        cache = self.cache[seq_ids]
        future = torch.arange(cache.shape[1]) > position_ids[..., None]
        weights = (self.query(hidden) @ cache.mT).masked_fill(future, -torch.inf).softmax(-1)
        return self.head(hidden + weights @ cache)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = OneLayerModel(NxDNeuronConfig(batch_size=2, sequence_length=32, padding_side="right"))
    # Padded on the left here: generate() pads again on the side that the model wants.
    input_ids = torch.tensor([[0, 0, 7, 8], [3, 4, 5, 6]])
    out = model.generate(input_ids, attention_mask=input_ids != 0, max_new_tokens=8, return_dict_in_generate=True)
    print(out.sequences, out.finish_reasons)
