"""generate() for any class with a `neuron_config` and a `forward`."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig

from ..runners.base import Runner
from ..runners.forward import ForwardRunner
from .assistants import Assistant
from .call import Hooks, run_call
from .options import Options, resolve_options
from .turns import exclusive


class NxDGenerationMixin(GenerationMixin):
    """Inherit this, set `neuron_config`, and define
    `forward(input_ids, position_ids, seq_ids, sampling_params[, attention_mask])`. See docs/mixin.md.
    """

    main_input_name = "input_ids"
    kv_cache_populated = False
    device = torch.device("cpu")  # where inputs and outputs live, whatever runs the graphs
    neuron_config: Any
    _has_fused_draft = False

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
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(
                f"`streamer` must have `put` and `end`, as TextStreamer does; got {type(streamer).__name__}."
            )
        if isinstance(attention_mask, GenerationConfig):  # transformers' own order of arguments
            attention_mask, generation_config = None, attention_mask
        try:
            if getattr(self, "neuron_config", None) is None:
                raise TypeError(f"{type(self).__name__} needs a `neuron_config` attribute, such as a NxDNeuronConfig.")
            if input_ids is None:
                input_ids = kwargs.pop("inputs", None)
            supervisor = kwargs.pop("_supervisor", None)
            if inputs_embeds is not None and "inputs_embeds" in self.get_required_kwargs():
                kwargs["inputs_embeds"], inputs_embeds = inputs_embeds, None
            model_kwargs = {name: kwargs.pop(name) for name in self.get_required_kwargs() if name in kwargs}
            tokenizer = getattr(self, "tokenizer", None) if tokenizer is None else tokenizer
            assistant = Assistant(self, assistant_model, drafter, tokenizer, assistant_tokenizer)
            draft_defaults = getattr(assistant_model, "generation_config", None)
            options = resolve_options(
                self._generation_defaults(),
                generation_config,
                kwargs,
                assistant.exists,
                draft_defaults,
                assistant_tokenizer is not None,
            )
            hooks = Hooks(
                _callables("logits_processor", logits_processor),
                _callables("stopping_criteria", stopping_criteria),
                prefix_allowed_tokens_fn,
                streamer,
                tokenizer,
                supervisor,
            )
            with exclusive(*assistant.stateful_models), torch.no_grad():
                runner = self._make_runner(options, model_kwargs)
                return run_call(runner, input_ids, attention_mask, options, hooks, assistant, inputs_embeds)
        finally:
            # Whatever went wrong, a thread that reads the stream must not wait for ever.
            if streamer is not None:
                streamer.end()

    def _make_runner(self, options: Options, model_kwargs: Mapping[str, Any]) -> Runner:
        return ForwardRunner(self, options.padding, model_kwargs)

    def _is_fused_draft(self, model: Any) -> bool:
        return False

    def _generation_defaults(self) -> GenerationConfig:
        if getattr(self, "generation_config", None) is None:
            config = getattr(self, "config", None)
            source = getattr(self.neuron_config, "checkpoint_id", None) or getattr(config, "name_or_path", None)
            revision = getattr(self.neuron_config, "checkpoint_revision", None)
            self.generation_config = read_generation_config(source, config, revision)
        return self.generation_config

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        is_decode: bool,
        attention_mask: Tensor | None = None,
        sampling_params: Tensor | None = None,
        seq_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """The arguments of one `forward` call. Those that `forward` does not name are dropped afterwards."""
        prepare = self.prepare_inputs_for_decode if is_decode else self.prepare_inputs_for_prefill
        return prepare(
            input_ids, attention_mask=attention_mask, sampling_params=sampling_params, seq_ids=seq_ids, **kwargs
        )

    def prepare_inputs_for_prefill(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        sampling_params: Tensor | None = None,
        seq_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """input_ids, attention_mask: (batch, width). Pads get position 0, so a row's largest marks its last token."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        return self._model_inputs(input_ids, (mask.cumsum(1) - 1) * mask, mask, sampling_params, seq_ids, kwargs)

    def prepare_inputs_for_decode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        sampling_params: Tensor | None = None,
        seq_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """attention_mask (batch, length) covers each row so far. input_ids is its newest tokens, or all of it."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        if input_ids.shape == mask.shape:
            input_ids = input_ids.gather(1, mask.cumsum(1).argmax(1, keepdim=True))
        positions = mask.sum(1, keepdim=True) + torch.arange(-input_ids.shape[1], 0)
        return self._model_inputs(input_ids, positions, mask, sampling_params, seq_ids, kwargs)

    def _model_inputs(
        self, ids: Tensor, positions: Tensor, mask: Tensor, params: Any, seq_ids: Any, kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": mask,
            "sampling_params": params,
            "seq_ids": torch.arange(len(ids)) if seq_ids is None else seq_ids,
            **{name: kwargs.get(name) for name in self.get_required_kwargs()},
        }

    def get_required_kwargs(self) -> list[str]:
        """The names of further generate() arguments to hand to every `forward` call."""
        return []

    def reset(self) -> None:
        """Called before a new batch is prefilled."""
        self.kv_cache_populated = False

    @classmethod
    def can_generate(cls) -> bool:
        return True


def read_generation_config(source: Any, config: Any, revision: str | None = None) -> GenerationConfig:
    """The checkpoint's own defaults, else those in the model's config."""
    if source:
        with contextlib.suppress(OSError):
            return GenerationConfig.from_pretrained(source, revision=revision or "main")
    return GenerationConfig.from_model_config(config) if isinstance(config, PretrainedConfig) else GenerationConfig()


def _callables(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise TypeError(f"`{name}` must be a list of callables; got {type(value).__name__}.")
    return list(value)
