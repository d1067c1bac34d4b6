"""Lets an engine that serves many clients go on after a step has raised, at the cost of the request to blame."""

from ..runners.base import Row
from ..runners.errors import NanLogitsError
from ..sampling.params import GREEDY
from ..stats import Stats
from .engine import Engine
from .overlap import Overlap
from .request import Status


def recover(engine: Engine, error: Exception) -> None:
    """Call this when `engine.step()` has raised `error`. It raises in turn if the model no longer runs at all.

    The step's requests become suspects, and each takes its next step alone, before any other. One that fails again
    gets the error. The others are prefilled again only if the failure cost them their cache.
    """
    _blame(engine, error)
    engine.executor.overlap = Overlap(engine.runner, engine.stats)
    engine.draft_slots.forget_all()
    for draft_engine in set(engine.executor.speculation.draft_engines) - {engine}:
        draft_engine.recover_runner()
        draft_engine.forget_slots()

    slots_were_emptied = engine.recover_runner()
    if slots_were_emptied:
        probe(engine)
    uncopied = {copy.slot for copy in engine.last_batch.copies if engine.slots.awaits_copy(copy.slot)}
    for slot in uncopied:  # the step failed before its copies
        engine.slots.forget(slot)
    for request in engine.scheduler.running:
        request.truncate(request.num_generated)  # the failed step may have noted more
        length = engine.slots.length(request.slot)
        # Recurrent layers cannot take back a whole chunk.
        is_overwritten = engine.slots.latest_restart(request.slot, length) < length
        if slots_were_emptied or request.slot in uncopied or is_overwritten:
            request.status = Status.WAITING
        elif request.status is not Status.WAITING:
            engine.executor.speculation.start(request)


def _blame(engine: Engine, error: Exception) -> None:
    running = engine.scheduler.running
    for request in running:
        if request.is_suspect:  # the first of those ran alone
            request.fail(error)
            engine.end(request, "error")
            return
    if not running:
        raise error
    in_step = [request for request in engine.last_batch.requests if not request.finish_reason]
    nan_slots = error.slots if isinstance(error, NanLogitsError) else ()
    with_nan = [request for request in in_step if request.slot in nan_slots]
    for request in with_nan or in_step or running:
        request.is_suspect = True


def probe(engine: Engine) -> None:
    """Raise unless the model can prefill and decode. It overwrites the first slot, and counts nothing."""
    runner = engine.runner
    wants_logits = not runner.can_sample(GREEDY)
    engine.slots.forget(0)
    engine.use_adapters({})
    runner.prefill([Row(0, [0], 0, GREEDY, wants_logits)], Stats())
    runner.decode([Row(0, [0, 0], 1, GREEDY, wants_logits)], Stats())
