"""A smaller model with the target's tokenizer, run by a runner of its own."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runners.base import Draft, Outcome, Row, Runner
from ..sampling.host import HostSampler
from ..sampling.params import SamplingParams
from ..stats import Stats
from .cached import CachedDrafter


class ModelDrafter(CachedDrafter):
    """It follows the row's penalties and filters, but none of the host's processors: some of those keep state."""

    def __init__(self, runner: Runner, target: Runner, stats: Stats) -> None:
        super().__init__()
        self.runner, self.target, self.stats = runner, target, stats
        self.capacity = runner.capacity
        self.has_logits = self._has_confidence = runner.returns_logits
        self.max_prefill = None if runner.continues else runner.max_prompt_length

    def rows_to_prefill(self, rows: Sequence[Row]) -> list[Row]:
        behind = super().rows_to_prefill(rows)
        if self.runner.continues or not behind:
            return behind
        self._held.clear()  # such a model can only start again, with the whole batch
        return super().rows_to_prefill(rows)

    def prefill(self, rows: Sequence[Row]) -> None:
        greedy = SamplingParams()
        wants_logits = not self.runner.samples(greedy)
        known = [Row(row.slot, self.known(row.tokens), row.start, greedy, wants_logits) for row in rows]
        if self.runner.continues:
            for row in known:
                self.runner.extend(row, self.stats)
        else:
            self.runner.prefill(known, self.stats)

    def known(self, tokens: list[int]) -> list[int]:
        """A copy without the ids that only the target's wider head has."""
        size = self.runner.vocab_size
        return list(tokens) if size is None or size == self.target.vocab_size else [t * (t < size) for t in tokens]

    def propose(self, rows: Sequence[Row]) -> list[Draft]:
        self.run([Drafting(self, row) for row in rows if row.max_drafts])
        return [row.draft for row in rows]

    def run(self, active: Sequence["Drafting"]) -> None:
        while active:
            outcomes = self.runner.decode([each.next_row() for each in active], self.stats)
            active = [each for each, outcome in zip(active, outcomes, strict=True) if each.take(outcome)]


class Drafting:
    """One row's draft in the making."""

    def __init__(self, drafter: ModelDrafter, row: Row) -> None:
        runner, params = drafter.runner, row.params
        self.row, self.tokens, self.position = row, drafter.known(row.tokens), drafter.held(row)
        self.vocab_size = drafter.target.vocab_size  # None for a subclass that returns only tokens
        self.keeps_logits = drafter.has_logits and (params.is_sampled or params.fsd_threshold > 0)
        self.params = SamplingParams()  # a model that returns only tokens drafts greedily
        if drafter.has_logits:
            self.params = dataclasses.replace(
                params, processors={}, logprobs=row.min_confidence > 0, top_logprobs=0, confidence_measure=None
            )
        is_wider = (runner.vocab_size or 0) > (self.vocab_size or math.inf)
        self.wants_logits = drafter.has_logits and (self.keeps_logits or is_wider or not runner.samples(self.params))
        self.sampler = HostSampler(self.params)
        row.draft = Draft()

    def next_row(self) -> Row:
        tokens = self.tokens if self.position + 1 == len(self.tokens) else self.tokens[: self.position + 1]
        return Row(self.row.slot, tokens, self.position, self.params, self.wants_logits)

    def take(self, outcome: Outcome) -> bool:
        """Returns whether to go on."""
        self.position += 1
        if self.position < len(self.tokens):
            return True
        draft = self.row.draft
        if outcome.logits is not None:
            token, confidence = self.choose(outcome.logits[0])
        else:
            token = outcome.tokens[0]
            confidence = math.exp(outcome.sampled_logprobs[0]) if self.params.logprobs else 1.0
        if token >= (self.vocab_size or math.inf):
            return False
        self.tokens.append(token)
        draft.tokens.append(token)
        draft.confidences.append(confidence)
        is_sure = confidence >= self.row.min_confidence
        return is_sure and len(draft.tokens) < self.row.max_drafts and token not in self.row.params.eos_token_ids

    def choose(self, logits: Tensor) -> tuple[int, float]:
        """The next token from logits (vocabulary,), and its probability."""
        extra = (self.vocab_size or len(logits)) - len(logits)  # a negative pad cuts
        logits = F.pad(logits, (0, extra), value=-torch.inf)
        return draw_draft(self.sampler, self.tokens, logits, self.row.draft, self.keeps_logits)


def draw_draft(sampler: HostSampler, tokens: list[int], logits: Tensor, draft: Draft, keep: bool) -> tuple[int, float]:
    """The token after `tokens`, which end with the draft so far, and its probability. `keep` records the scores."""
    scores, step = sampler.warp(tokens, sampler.process(tokens, logits)), len(draft.tokens)
    token, probs = sampler.pick(len(tokens) - step, scores, f"draft {step}"), scores.softmax(-1)
    if keep:
        draft.probs.append(probs)
        draft.logits.append(logits)
    return token, float(probs[token])
