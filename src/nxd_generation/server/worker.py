"""The thread that loads the model and steps its engine. Others reach it only through its inbox."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..api.errors import ApiError, failed_generation, log_failure
from ..api.prepare import Preparer, api_defaults
from ..client.text_client import TextClient
from ..engine.engine import Engine
from ..engine.recovery import probe, recover
from ..engine.request import Delta, Request
from ..messages import logger
from ..stats import Stats
from ..text.grammars.compiler import compile_grammar
from .job import Job
from .metrics import Metrics
from .request_log import RequestLog
from .settings import ServerSettings

Loader = Callable[[], tuple[Any, Mapping[str, Any]]]  # gives the model, and keywords of generate()


class Worker:
    # These are there once it is ready.
    model: Any
    keywords: Mapping[str, Any]  # generate()'s: the drafter, and defaults that outrank the checkpoint's
    preparer: Preparer
    _client: TextClient
    _engine: Engine

    def __init__(self, load: Loader, settings: ServerSettings) -> None:
        self._load = load
        self.settings = settings
        self.stats = Stats()
        self.request_log = RequestLog(settings.request_log)
        self.is_ready = False
        self.failure: Exception | None = None
        self.settled = threading.Event()  # it is ready, or has failed
        self._jobs: dict[Request, Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._has_mail = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        gauges = {
            "queue_length": ("Sequences that wait for a slot", lambda: len(self._engine.scheduler.waiting)),
            "slots_busy": ("Slots in use", lambda: self.num_slots - len(self._engine.slots.free)),
            "slots_free": ("Slots not in use", lambda: len(self._engine.slots.free)),
            "cache_usage_ratio": ("The share of all slots' positions that running sequences fill", self._cache_usage),
        }
        self.metrics = Metrics(
            self.stats, {name: (about, self._once_ready(read)) for name, (about, read) in gauges.items()}
        )

    def _once_ready(self, read: Callable[[], float]) -> Callable[[], float]:
        return lambda: read() if self.is_ready else 0

    def _cache_usage(self) -> float:
        filled = sum(len(request.tokens) for request in list(self._engine.scheduler.running))
        return filled / (self.num_slots * self.preparer.capabilities.capacity)

    @property
    def num_slots(self) -> int:
        return self.preparer.capabilities.num_slots

    @property
    def room_for_pictures(self) -> int:
        """In a body. A model that is still loading may turn out to take them."""
        return 0 if self.is_ready and not self.preparer.capabilities.max_images else self.settings.max_image_bytes

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread, and waits for it unless it is still loading the model."""
        self._is_stopping = True
        self._has_mail.set()
        if self.settled.is_set():
            self._thread.join()
        self.request_log.close()

    def check_ready(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "The engine has died. Restart it." if self.failure else "The model is still loading.")

    @property
    def adapter_names(self) -> list[str]:
        return list(self._engine.adapters) if self.is_ready else []

    def adapter_for(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself. Any other name is a 404."""
        if model in (None, *self.settings.model_names):
            return None
        self.check_ready()  # which adapters there are is not known before
        if model in self._engine.adapters:
            return model
        others = ", and the adapters in /v1/models" if self._engine.adapters else ""
        message = f"This server has only the model `{self.settings.served_model_name}`{others}."
        raise ApiError(404, message, "model", "model_not_found")

    def submit(self, job: Job) -> None:
        self._send(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        self._send(partial(self._drop, job))

    def _send(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)
        self._has_mail.set()

    def _run(self) -> None:
        try:
            self._prepare()
            while self._wait_for_mail():
                self._serve_until_idle()
        except Exception as error:
            if self.is_ready:
                log_failure("The engine has died", error)
            self.failure = error
            self.is_ready = False
            self.settled.set()
            self._refuse_all()

    def _prepare(self) -> None:
        self.model, self.keywords = self._load()
        defaults = api_defaults(self.model.generation_config)
        self._client = TextClient(self.model, self.keywords, defaults, self.stats, mixes_sampling=True)
        self._engine = self._client.engine
        self.preparer = Preparer(self._client.requests, self._client.speculation)
        self._warm_up_grammars()
        self._read_processor()
        with self._client.session():
            probe(self._engine)
        self.is_ready = True
        self.settled.set()

    def _read_processor(self) -> None:
        """Reading it may add to the tokenizer, which must not happen while other threads use that."""
        if self.preparer.capabilities.max_images:
            try:
                _ = self.model.processor
            except (ImportError, ValueError) as error:
                logger.warning("This server will refuse pictures. %s", error)

    def _warm_up_grammars(self) -> None:
        """The first one holds the GIL while llguidance reads the vocabulary, which must not happen while serving."""
        tool = {"type": "function", "function": {"name": "f"}}
        for is_chat, given in ((False, {}), (True, {}), (True, {"tools": [tool]})):
            with contextlib.suppress(ValueError):
                eos = self._client.requests.options(is_chat, given).eos_token_id
                compile_grammar(self.model.tokenizer, self.model.config.vocab_size, eos, lambda _: '"a"', "warm-up")

    def _wait_for_mail(self) -> bool:
        """False once it is told to stop."""
        if not self._is_stopping:
            self._has_mail.wait()
            self._has_mail.clear()
        return not self._is_stopping

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            action = self._inbox.get()
            action()

    def _serve_until_idle(self) -> None:
        with self._client.session(self.settings.prefill_budget):
            self._read_inbox()
            while self._engine.has_work and not self._is_stopping:
                self._step()
                self._read_inbox()

    def _step(self) -> None:
        began = time.perf_counter()
        try:
            deltas = self._engine.step()
        except Exception as error:
            log_failure("A step failed", error)
            recover(self._engine, error)
            return
        for request in self._engine.last_batch.started:
            self._note_start(request, began)
        for delta in deltas:
            self._publish(delta)

    def _note_start(self, request: Request, when: float) -> None:
        job = self._jobs.get(request)
        if job is not None and job.timelines[request].started is None:
            job.timelines[request].started = when
            self.metrics.observe_start(request, job.timelines[request])

    def _publish(self, delta: Delta) -> None:
        request = delta.request
        job = self._jobs.get(request)
        if job is None:  # its client has left
            return
        if request.error is not None:
            self._drop(job, "error")
            job.fail(failed_generation(request.error))
            return
        self.metrics.observe(job.publish(delta))
        if delta.finish_reason:
            del self._jobs[request]
            self.metrics.observe_end(request, job.timelines[request], delta.finish_reason)

    def _add(self, job: Job) -> None:
        for request in job.requests:
            self._jobs[request] = job
            if self.is_ready:
                self._engine.add(request)

    def _drop(self, job: Job, reason: str = "abort") -> None:
        for request in job.requests:
            if self._jobs.pop(request, None) and self.is_ready:
                self._engine.abort(request)
                self.metrics.finished.labels(reason).inc()

    def _refuse_all(self) -> None:
        while True:
            self._read_inbox()
            for job in set(self._jobs.values()):
                job.fail(ApiError(503, "The engine has died. Restart the server."))
            self._jobs.clear()
            if not self._wait_for_mail():
                return
