"""lm-evaluation-harness on a compiled model, with the small task beside this file. Needs `pip install lm-eval`."""

from pathlib import Path

import lm_eval
import lm_eval.tasks
import torch
from lm_eval.api.model import LM

from nxd_generation import NeuronModelForCausalLM


class CompiledLM(LM):
    def __init__(self, model):
        super().__init__()
        self.model, self.tokenizer = model, model.tokenizer

    def loglikelihood(self, requests):
        return [self.judge(*request.args) for request in requests]

    def judge(self, context, continuation):
        """The continuation's log-probability, and whether greedy decoding gives it."""
        prompt = self.tokenizer.encode(context) or [self.tokenizer.eos_token_id]
        answer = self.tokenizer.encode(continuation, add_special_tokens=False)
        logprob = self.model.score(torch.tensor([prompt + answer]))[0, len(prompt) :].sum()
        greedy = self.model.generate(torch.tensor([prompt]), max_new_tokens=len(answer), do_sample=False)
        return float(logprob), greedy[0, len(prompt) :].tolist() == answer

    def loglikelihood_rolling(self, requests):
        """For texts that fit `sequence_length`."""
        texts = ([self.tokenizer.eos_token_id, *self.tokenizer.encode(request.args[0])] for request in requests)
        return [float(self.model.score(torch.tensor([text])).sum()) for text in texts]

    def generate_until(self, requests):
        answers = []
        for context, settings in (request.args for request in requests):
            ids, stops = torch.tensor([self.tokenizer.encode(context)]), settings.get("until", [])
            output = self.model.generate(ids, max_new_tokens=settings.get("max_gen_toks", 64), stop_strings=stops)
            text = self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
            answers.append(min([text, *(text.partition(stop)[0] for stop in stops)], key=len))
        return answers


TASK = {
    "task": "capitals",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).parent / "capitals.jsonl")}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": "cities",
    "doc_to_target": "capital",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}

model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
config = NeuronModelForCausalLM.get_neuron_config(model_id, sequence_length=256, prompt_scoring=True)
lm = CompiledLM(NeuronModelForCausalLM.from_pretrained(model_id, config))
manager = lm_eval.tasks.TaskManager(include_defaults=False)
scores = lm_eval.simple_evaluate(lm, tasks=[TASK], task_manager=manager)["results"]["capitals"]
print(scores)
