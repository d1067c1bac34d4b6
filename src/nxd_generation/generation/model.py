"""A transformers causal language model, compiled to static graphs."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ..backends.base import Backend
from ..backends.select import select_backend
from ..config import NxDNeuronConfig
from ..messages import logger
from ..runners.base import Row, Runner
from ..runners.graph import GraphRunner
from ..sampling.params import SamplingParams
from ..stats import Stats
from . import hub, saved
from .mixin import NxDGenerationMixin
from .options import Options
from .prompts import read_texts
from .slots import forward_slots
from .sources import DEFAULT_SPECULATION_LENGTH, FolderSource, MemorySource, ModelSource, default_config
from .turns import exclusive

ModelId = str | os.PathLike[str]


class NeuronModelForCausalLM(NxDGenerationMixin, nn.Module):
    """Make one with `from_pretrained`, `from_model` or `export`; the constructor is internal.

    `tokenizer` is the checkpoint's, or None. It serves `stop_strings` and is saved with the model.
    """

    def __init__(self, source: ModelSource, neuron_config: Any, backend: type[Backend], load: bool) -> None:
        super().__init__(copy.deepcopy(source.config))
        self.generation_config, self.tokenizer = source.generation_config(), source.tokenizer()
        self._runner = GraphRunner(source.compile(neuron_config, backend, load))
        self.neuron_config: NxDNeuronConfig = self._runner.config
        self._has_fused_draft = source.draft is not None
        self.eval()
        if load:
            self._runner.load()

    @property
    def dtype(self) -> torch.dtype:
        return self.neuron_config.torch_dtype

    @property
    def backend(self) -> str:
        """The name of the back end that runs the graphs."""
        return self._runner.backend.name

    @classmethod
    def get_neuron_config(
        cls,
        model_name_or_path: ModelId,
        config: PretrainedConfig | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        instance_type: str | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        tensor_parallel_size: int | None = None,
        **fields: Any,
    ) -> NxDNeuronConfig:
        """Defaults for a checkpoint: batch 1, its length up to 4096, its dtype, and sampling on the device.

        Further keywords are fields of NxDNeuronConfig.
        """
        given = {
            "checkpoint_id": str(model_name_or_path),
            "checkpoint_revision": revision,
            "target": instance_type,
            "batch_size": batch_size,
            "sequence_length": sequence_length,
            "tp_degree": tensor_parallel_size,
        }
        fields = {name: value for name, value in given.items() if value is not None} | fields
        if config is not None:
            if fields.get("assistant_early_exit"):
                fields.setdefault("speculation_length", DEFAULT_SPECULATION_LENGTH)
            return default_config(config, True, fields)
        return FolderSource(model_name_or_path, token=token, revision=revision).neuron_config(True, **fields)

    @classmethod
    def from_pretrained(
        cls,
        model_id: ModelId,
        neuron_config: NxDNeuronConfig | None = None,
        backend: str = "auto",
        draft_model: Any = None,
        **hub_options: Any,
    ) -> "NeuronModelForCausalLM":
        """Load a saved model, or compile a checkpoint. `model_id` is a folder or a name on the Hugging Face Hub.

        `draft_model` is fused into the graphs: a name or folder too, or a transformers model.
        `hub_options`: revision, token, cache_dir, force_download and local_files_only.
        """
        kind = select_backend(backend)
        return cls(_open(model_id, neuron_config, None, draft_model, hub_options), neuron_config, kind, load=True)

    @classmethod
    def export(
        cls,
        model_id: ModelId,
        neuron_config: NxDNeuronConfig,
        config: PretrainedConfig | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        load_weights: bool = False,
        backend: str = "auto",
        draft_model: Any = None,
        **hub_options: Any,
    ) -> "NeuronModelForCausalLM":
        """Compile a checkpoint for `save_pretrained`, which needs no chip. The first call loads the weights."""
        kind = select_backend(backend, to_export=not load_weights)
        source = _open(
            model_id, neuron_config, config, draft_model, hub_options | {"token": token, "revision": revision}
        )
        return cls(source, neuron_config, kind, load=load_weights)

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel,
        neuron_config: NxDNeuronConfig | None = None,
        backend: str = "auto",
        tokenizer: Any = None,
        draft_model: Any = None,
    ) -> "NeuronModelForCausalLM":
        """Compile a model in memory, which stays usable and unchanged."""
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"`model` must be a transformers model; got {type(model).__name__}. Try `from_pretrained`.")
        return cls(
            MemorySource(model, tokenizer).with_draft(draft_model), neuron_config, select_backend(backend), load=True
        )

    def save_pretrained(self, save_directory: ModelId) -> None:
        """Write a folder that `from_pretrained` loads on its own. An earlier save stays whole until this one is."""
        folder, backend = Path(save_directory).expanduser(), self._runner.backend

        def write(staging: Path) -> None:
            backend.blueprint.save(staging)
            self.generation_config.to_json_file(staging / "generation_config.json")
            if self.tokenizer is not None and saved.holds_others(folder, hub.TOKENIZER_FILES):
                logger.warning("Keeping the tokenizer that is already in %s.", folder)
            elif self.tokenizer is not None:
                self.tokenizer.save_pretrained(staging)
            backend.save(staging)

        backend.on_first_rank(lambda: saved.write_folder(folder, backend.name, write))
        backend.blueprint.rewritten(folder)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        attention_mask: Tensor | None = None,
    ) -> Any:
        """Write input_ids (batch, length) at position_ids into the slots seq_ids (batch,), as in optimum-neuron.

        Gives the next tokens (batch,) with `on_device_sampling`, by sampling_params (batch, 3), and otherwise float32
        logits (batch, 1, vocabulary); `output_logits` gives both. Other slots are left alone. A call that is
        `speculation_length` wide and past position 0 scores each of its tokens.
        """
        for name, value in (
            ("output_attentions", output_attentions),
            ("output_hidden_states", output_hidden_states),
            ("return_dict", return_dict),
        ):
            if value:
                raise ValueError(f"`{name}` is not supported: forward returns a bare tensor of tokens or logits.")
        with exclusive(self):
            output = forward_slots(self._runner, input_ids, position_ids, seq_ids, sampling_params, attention_mask)
        self.kv_cache_populated = True
        return output

    def score(self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: None = None) -> Tensor:
        """The log-probability of each token of input_ids (batch, width) after those before it; (batch, width).

        A row's first token and its padding get 0. There may be any number of rows. `prompt_scoring` makes it fast.
        """
        if token_type_ids is not None:
            raise ValueError("`token_type_ids` is not supported: pass `return_token_type_ids=False` to the tokenizer.")
        ids, mask = read_texts(input_ids, attention_mask, self._runner)
        logprobs = torch.zeros(ids.shape, dtype=torch.float32)
        with exclusive(self), torch.no_grad():
            self._runner.load()
            for row, kept, out in zip(ids, mask, logprobs, strict=True):
                scored = self._runner.score(Row(0, row[kept].tolist(), 0, SamplingParams()), 0, Stats())
                out[kept.nonzero()[1:, 0]] = out.new_tensor([each.logprob for each in scored])
        return logprobs

    def _make_runner(self, options: Options, model_kwargs: Mapping[str, Any]) -> Runner:
        return self._runner

    def _is_fused_draft(self, model: Any) -> bool:
        # A predictor is always passed to transformers' generate(), and such a call should run here unchanged.
        blueprint = self._runner.backend.blueprint
        if not (blueprint.predicts and blueprint.draft and hasattr(model, "pre_projection")):
            return False
        ours, theirs = blueprint.draft.read("pre_projection.weight"), model.pre_projection.weight.cpu()
        return ours.shape == theirs.shape and ours.float().allclose(theirs.float(), rtol=0.01, atol=1e-6)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NeuronModelForCausalLM":
        """`to`, `half` and `cuda` all come here, and would do nothing."""
        probe = fn(torch.zeros(1, dtype=self.dtype))
        if probe.dtype != self.dtype or probe.device != self.device:
            raise ValueError(
                "A compiled model cannot be moved or cast. Compile it with another `backend` or `torch_dtype`."
            )
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A compiled model cannot be copied or pickled. Use `save_pretrained` and `from_pretrained`.")

    def extra_repr(self) -> str:
        config = self.neuron_config
        return (
            f"{self.config.model_type}, backend={self.backend}, batch_size={config.batch_size}, "
            f"sequence_length={config.sequence_length}, graphs={len(self._runner.backend.shapes)}"
        )


def _open(
    model_id: ModelId, neuron_config: Any, config: Any, draft_model: Any, hub_options: dict[str, Any]
) -> ModelSource:
    hub.check_hub_options(hub_options)
    if getattr(neuron_config, "checkpoint_id", None) == str(model_id) and not hub_options.get("revision"):
        hub_options["revision"] = neuron_config.checkpoint_revision
    return FolderSource(model_id, config, **hub_options).with_draft(draft_model, **hub_options)
