"""generate() for any class with a `neuron_config` and a `forward`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin

from ..client.assistant import Assistant
from ..client.engines import engine_of
from ..loading.hub import read_generation_config
from ..requests.options import Options
from ..requests.resolve import OptionResolver
from ..runners.capabilities import Capabilities
from ..runners.forward_hooks import ForwardHooks
from .caches import pop_cache, with_cache
from .call import GenerateCall, Hooks
from .inputs import Inputs, Tensors, read_inputs
from .pipelines import register_for_pipelines

ON_STEP = "_on_step"  # an internal keyword of generate(), for `Hooks.on_step`


class _DefaultGenerationConfig:
    """The checkpoint's, unless the model sets, inherits or forwards one. Pipelines read it before any call."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        with suppress(AttributeError):
            return super(NxDGenerationMixin, model).generation_config  # type: ignore[misc]
        with suppress(AttributeError):
            return model.__getattr__("generation_config")
        model.generation_config = model._read_generation_config()
        return model.generation_config


class NxDGenerationMixin(ForwardHooks, GenerationMixin):
    """Inherit this, set `neuron_config`, and define
    `forward(input_ids, position_ids, seq_ids, sampling_params[, attention_mask])`. See docs/mixin.md.
    """

    generation_config: Any = _DefaultGenerationConfig()
    main_input_name = "input_ids"
    input_modalities = "text"
    output_modalities = "text"
    device = torch.device("cpu")  # where inputs and outputs live, whatever runs the graphs
    neuron_config: Any
    _pipeline_class: Any = AutoModelForCausalLM
    _further_inputs: tuple[str, ...] = ()  # keywords of generate() that are tensors

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_for_pipelines(cls.__name__, cls._pipeline_class)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Optional. Takes the model's `config`, and hands all arguments on to a base class that has a use for them."""
        if getattr(super().__init__, "__func__", nn.Module.__init__) is not nn.Module.__init__:
            super().__init__(*args, **kwargs)
            return
        super().__init__()
        if args or "config" in kwargs:
            self.config = args[0] if args else kwargs["config"]

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        logits_processor: Iterable[Any] | None = None,
        stopping_criteria: Iterable[Any] | None = None,
        prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None,
        assistant_model: Any = None,
        streamer: Any = None,
        tokenizer: Any = None,
        assistant_tokenizer: Any = None,
        drafter: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' generate(). input_ids and attention_mask are (batch, width), padded on either side.

        Returns the input as given followed by the new tokens, or with `return_dict_in_generate=True` an output that
        also has `finish_reasons` and `stats`. docs/generate.md lists the options.
        """
        if isinstance(attention_mask, GenerationConfig):  # transformers' own order of arguments
            generation_config = attention_mask
            attention_mask = None
        with ending(streamer):
            if getattr(self, "neuron_config", None) is None:
                raise TypeError(f"{type(self).__name__} needs a `neuron_config` attribute, such as a NxDNeuronConfig.")
            if input_ids is None:
                input_ids = kwargs.pop("inputs", None)
            if tokenizer is None:
                tokenizer = getattr(self, "tokenizer", None)
            if inputs_embeds is not None and "inputs_embeds" in self.get_required_kwargs():
                kwargs["inputs_embeds"] = inputs_embeds
                inputs_embeds = None
            model_kwargs = {name: kwargs.pop(name) for name in self.get_required_kwargs() if name in kwargs}
            hooks = Hooks(
                logits_processor=_callables("logits_processor", logits_processor),
                stopping_criteria=_callables("stopping_criteria", stopping_criteria),
                streamer=streamer,
                tokenizer=tokenizer,
                on_step=kwargs.pop(ON_STEP, None),
            )
            further = {name: kwargs.pop(name) for name in self._further_inputs if name in kwargs}
            tensors = Tensors(input_ids, attention_mask, inputs_embeds, prefix_allowed_tokens_fn, further)
            has_encoder = "decoder_input_ids" in self._further_inputs
            cached_ids = further.get("decoder_input_ids") if has_encoder else input_ids
            cache = pop_cache(kwargs, generation_config, cached_ids)
            if kwargs.get("decoder_start_token_id") is not None and not has_encoder:
                raise ValueError("`decoder_start_token_id` is not supported: only an encoder-decoder model has one.")

            assistant = Assistant(self, assistant_model, drafter, tokenizer, assistant_tokenizer)
            resolver = OptionResolver(self._generation_defaults(), tokenizer, assistant.drafts)
            options = resolver.resolve(kwargs, generation_config)
            engine = engine_of(self, options.padding, model_kwargs)
            inputs = self._read_generate_inputs(tensors, options, engine.runner.capabilities)
            if cache is not None:
                inputs = with_cache(self, inputs, cache, options)
            return self._run_generate_call(GenerateCall(engine, inputs, options, hooks, assistant))

    def _read_generate_inputs(self, tensors: Tensors, options: Options, capabilities: Capabilities) -> Inputs:
        return read_inputs(tensors, options, capabilities)

    def _run_generate_call(self, call: GenerateCall) -> Any:
        return call.run()

    def _read_generation_config(self) -> GenerationConfig:
        config = getattr(self, "config", None)
        source = getattr(self.neuron_config, "checkpoint_id", None) or getattr(config, "name_or_path", None)
        revision = getattr(self.neuron_config, "checkpoint_revision", None)
        return read_generation_config(source, config, revision)

    def _generation_defaults(self) -> GenerationConfig:
        if self.generation_config is None:
            self.generation_config = self._read_generation_config()
        return self.generation_config

    @classmethod
    def can_generate(cls) -> bool:
        return True


@contextmanager
def ending(streamer: Any) -> Iterator[None]:
    """Whatever goes wrong, a thread that reads the stream must not wait for ever."""
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise TypeError(f"`streamer` must have `put` and `end`, as TextStreamer does; got {type(streamer).__name__}.")
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def _callables(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise TypeError(f"`{name}` must be a list of callables; got {type(value).__name__}.")
    return list(value)
