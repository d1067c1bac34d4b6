"""Users' own classes on the mixin. Each computes with a transformers model, keeping state in a different way."""

from types import SimpleNamespace

import torch

from nxd_generation import NxDGenerationMixin, Sampler
from tests.tiny import neuron_config


class Slotted(NxDGenerationMixin):
    """Takes no mask and keeps each slot's tokens by position. A slot left out of a decode call is lost."""

    def __init__(self, model, **fields):
        self.neuron_config = neuron_config(**{"on_device_sampling": False} | fields)
        self.model, self.calls = model, []
        self.slots = torch.zeros(self.neuron_config.batch_size, self.neuron_config.sequence_length, dtype=torch.long)

    def forward(self, input_ids, position_ids, seq_ids, sampling_params):
        self.calls.append((input_ids, position_ids, seq_ids, sampling_params))
        is_prefill = not self.kv_cache_populated
        if not is_prefill:
            self.slots[[slot not in seq_ids for slot in range(len(self.slots))]] = 1
        logits = []
        for ids, positions, slot in zip(input_ids, position_ids, seq_ids, strict=True):
            if is_prefill:
                length = int(positions.max()) + 1
                ids = ids[:length] if self.neuron_config.padding_side == "right" else ids[-length:]
                positions = torch.arange(length)
            self.slots[slot, positions] = ids
            scored = self.model(self.slots[slot, : positions[-1] + 1][None]).logits[0]
            logits.append(scored[-1:] if is_prefill else scored[positions])
        return self.present(torch.stack(logits), sampling_params)

    def present(self, logits, sampling_params):
        if self.neuron_config.on_device_sampling:
            return SimpleNamespace(tokens=Sampler(self.neuron_config)(logits[:, -1], sampling_params))
        return logits


class Appending(NxDGenerationMixin, torch.nn.Module):
    """Takes a mask and appends to a growing batch, as a transformers cache does. It needs left padding."""

    def __init__(self, model):
        super().__init__()
        self.neuron_config = SimpleNamespace(batch_size=4, sequence_length=64, padding_side="left")
        self.model, self.config = model, model.config

    def reset(self):
        self.ids = self.positions = torch.zeros(0, dtype=torch.long)

    def forward(self, input_ids, position_ids, seq_ids, sampling_params, attention_mask):
        self.ids, self.positions = torch.cat([self.ids, input_ids], 1), torch.cat([self.positions, position_ids], 1)
        logits = self.model(self.ids, attention_mask=attention_mask, position_ids=self.positions).logits
        return SimpleNamespace(logits=logits[:, -input_ids.shape[1] :])
