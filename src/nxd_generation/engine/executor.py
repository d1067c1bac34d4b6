"""Carries out the scheduler's batches: makes rows for the runner, and gives each request its new tokens."""

from dataclasses import replace

import torch

from ..runners.base import Outcome, Row, Runner
from ..sampling.params import GREEDY
from ..stats import Stats
from .guidance import run_with_guidance
from .host_sampling import BatchProcessor, PendingRow, sample_on_host
from .overlap import Overlap
from .request import Request, Status
from .scheduler import Batch
from .slot_pool import SlotPool
from .speculation import Speculation


class Executor:
    """An error in one request's own settings or grammar fails that request. Any other is raised."""

    def __init__(
        self,
        runner: Runner,
        slots: SlotPool,
        stats: Stats,
        speculation: Speculation,
        batch_processor: BatchProcessor | None,
    ) -> None:
        self.runner = runner
        self.slots = slots
        self.stats = stats
        self.speculation = speculation
        self.batch_processor = batch_processor
        self.overlap = Overlap(runner, stats)

    def execute(self, batch: Batch) -> None:
        if batch.moved:
            self.overlap.discard()  # its rows are in the old slots
        for copy in batch.copies:
            self.runner.copy(copy.source, copy.slot, copy.length, self.stats)
            self.slots.note_copied(copy.slot)
        for request in batch.moved:
            self.speculation.start(request)
        for request in batch.started:
            if request.past:
                self._write_past(request)
            self.stats.reused_positions += request.num_reused
            self.speculation.start(request)
        for request in batch.requests:
            request.update_mask()

        chunks = {request: count for request, count in batch.chunks.items() if not request.error}
        decoding = [request for request in batch.decoding if not request.error]
        if chunks:
            self._prefill(chunks, decoding)
        elif decoding:
            self._decode(decoding)

    def _write_past(self, request: Request) -> None:
        request.num_reused = request.past[0][0].shape[1]
        tokens = request.tokens[: request.num_reused]
        self.runner.write_slot(request.slot, tokens, request.past)
        self.slots.write(request.slot, 0, tokens)

    def _prefill(self, chunks: dict[Request, int], riding: list[Request]) -> None:
        first = next(iter(chunks))  # the scheduler leaves it alone in the first three cases
        start = self.slots.length(first.slot)
        stop = start + chunks[first]
        before_last = len(first.tokens) - 1
        if first.pool is not None:
            self._embed(first, start, stop)
        elif first.awaits_scores:
            self._score(first, start, min(stop, before_last))
        elif first.num_generated and first.negative is None:
            # It starts again after a failure. Its next token must come from a decode step, as it would have.
            self._prefill_together({first: min(stop, before_last) - start}, [])
            if stop >= before_last:
                first.status = Status.DECODING
        else:
            self._prefill_together(chunks, riding)

    def _prefill_together(self, chunks: dict[Request, int], riding: list[Request]) -> None:
        """A token is chosen for each of `riding`, and for each prompt that its chunk completes."""
        requests = list(riding)
        rows = [replace(self._decode_row(request), embeds=None, is_riding=True) for request in riding]
        partial = []
        for request, count in chunks.items():
            row = self._row(request, self.slots.length(request.slot))
            if row.start + count < len(request.tokens):
                partial.append(replace(row, tokens=row.tokens[: row.start + count], is_partial=True))
            else:
                requests.append(request)
                rows.append(row)
        outcomes = run_with_guidance(self.runner, requests, rows + partial, self.stats, is_prefill=True)[: len(rows)]
        for row in partial:
            self.slots.write(row.slot, row.start, row.tokens[row.start :])
        self._sample_on_host(requests, rows, outcomes)
        self._record(requests, rows, outcomes)

    def _embed(self, request: Request, start: int, stop: int) -> None:
        """Prefill the positions from `start` to `stop`, keeping their hidden states to pool them after the last."""
        assert request.pool is not None
        if not start:
            request.hidden_states.clear()  # it may start again after a failure
        hidden = self.runner.embed(Row(request.slot, request.tokens[:stop], start, GREEDY), self.stats)
        request.hidden_states.append(hidden)
        self.slots.write(request.slot, start, request.tokens[start:stop])
        if stop == len(request.tokens):
            request.embedding = request.pool(torch.cat(request.hidden_states))
            request.hidden_states.clear()
            request.finish_reason = "length"

    def _score(self, request: Request, start: int, stop: int) -> None:
        """The same, scoring the token after each of them. The prompt's last is left to be prefilled as usual."""
        row = Row(request.slot, request.tokens[: stop + 1], start, GREEDY)
        request.prompt_scores[start:] = self.runner.score(row, request.num_prompt_top, self.stats)
        self.slots.write(request.slot, start, request.tokens[start:stop])
        request.is_scored = stop == len(request.tokens) - 1
        if request.is_scored and len(request.tokens) >= request.max_length:
            request.finish_reason = "length"

    def _decode(self, requests: list[Request]) -> None:
        if self._can_run_ahead(requests):
            requests, rows, outcomes = self.overlap.decode(requests, self._decode_row)
        else:
            self.overlap.discard()
            rows = [self._decode_row(request) for request in requests]
            self.speculation.draft(requests, rows)
            for request, row in zip(requests, rows, strict=True):
                # A graph takes one mask a row, and each draft is followed by another.
                if request.masker and (row.draft.tokens or row.drafts_in_graph):
                    row.wants_logits = True
            outcomes = run_with_guidance(self.runner, requests, rows, self.stats, is_prefill=False)
        self._sample_on_host(requests, rows, outcomes)
        self.speculation.observe(rows, outcomes)
        for request in requests:
            request.is_suspect = False
        self._record(requests, rows, outcomes)

    def _can_run_ahead(self, requests: list[Request]) -> bool:
        """Not with drafts: a round's length is unknown until it is read, so the next cannot be laid out before."""
        if not self.runner.capabilities.can_run_ahead or self.speculation.has_drafts:
            return False
        return not any(
            request.masker or request.is_suspect or request.activations or self._wants_logits(request)
            for request in requests
        )

    def _decode_row(self, request: Request) -> Row:
        return self._row(request, len(request.tokens) - 1)

    def _row(self, request: Request, start: int) -> Row:
        wants_logits = self._wants_logits(request)
        row = Row(request.slot, request.tokens, start, request.params, wants_logits, request.mask, request.embeds)
        row.encoder_input = request.encoder_input
        row.activations = request.activations
        row.images = request.images
        return row

    def _wants_logits(self, request: Request) -> bool:
        if request.keep_scores or request.keep_logits or request.negative or self.batch_processor:
            return True
        return not self.runner.can_sample(request.params)

    def _sample_on_host(self, requests: list[Request], rows: list[Row], outcomes: list[Outcome]) -> None:
        """Choose for the rows that came back with logits and no token."""
        pending = [
            PendingRow(request, row, outcome)
            for request, row, outcome in zip(requests, rows, outcomes, strict=True)
            if not outcome.tokens
        ]
        if not pending:
            return
        self.stats.host_sampled_steps += 1
        if self.batch_processor:
            sample_on_host(pending, self.batch_processor)
            return
        for row in pending:
            try:
                sample_on_host([row])
            except Exception as error:  # only this request's own settings took part
                row.request.fail(error)

    def _record(self, requests: list[Request], rows: list[Row], outcomes: list[Outcome]) -> None:
        for request, row, outcome in zip(requests, rows, outcomes, strict=True):
            if request.error:
                continue
            try:
                request.append(outcome)
            except Exception as error:  # of its own stop rule
                request.fail(error)
                continue
            request.status = Status.DECODING
            self.slots.write(request.slot, row.start, request.tokens[row.start : -1])
