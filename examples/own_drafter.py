"""A drafter of your own: it guesses that a list of numbers goes on counting."""

import re

from nxd_generation import Draft, Drafter, NeuronModelForCausalLM


class CountingDrafter(Drafter):
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def propose(self, rows):
        return [self.guess(row) for row in rows]

    def guess(self, row):
        match = re.search(r"(\d+), (\d*)$", self.tokenizer.decode(row.tokens[-8:]).rstrip(","))
        if match is None:
            return Draft()
        counting = ", ".join(str(int(match[1]) + step) for step in range(1, 5))
        written = len(match[2]) + self.tokenizer.decode(row.tokens[-1]).endswith(",")
        return Draft(self.tokenizer.encode(counting[written:], add_special_tokens=False)[: row.max_drafts])


model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
config = NeuronModelForCausalLM.get_neuron_config(model_id, sequence_length=128, speculation_length=8)
model = NeuronModelForCausalLM.from_pretrained(model_id, config)

inputs = model.tokenizer("11, 12, 13, 14,", return_tensors="pt")
out = model.generate(
    **inputs, max_new_tokens=48, drafter=CountingDrafter(model.tokenizer), return_dict_in_generate=True
)
print(model.tokenizer.decode(out.sequences[0]))
print(f"{out.stats.accepted_tokens} of {out.stats.drafted_tokens} drafts accepted in {out.stats.rounds} rounds")
