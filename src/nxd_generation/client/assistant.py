"""The objects that a call gives to draft with, checked against the target."""

import inspect
from typing import Any

from transformers import PreTrainedModel

from ..drafters.base import Drafter
from ..drafters.candidates import is_generator
from ..loading.tokenizer import have_same_tokens, tokenizer_of
from ..modeling.eagle.config import NOT_ALONE, is_eagle_head
from ..modeling.families import is_predictor
from ..modeling.support import check_same_input
from ..requests.conflicts import DraftSources
from ..runners.forward_hooks import ForwardHooks
from ..text.token_bytes import token_bytes_of
from .engines import blueprint_of


class Assistant:
    """What drafts for `target`, unless an option says so: `model`, `drafter`, or the draft fused into it.

    `tokenizer` is the target's, and `own_tokenizer` is that of `model`.
    """

    def __init__(
        self, target: Any, model: Any = None, drafter: Any = None, tokenizer: Any = None, own_tokenizer: Any = None
    ) -> None:
        blueprint = blueprint_of(target)
        self.target = target
        self.has_fused_draft = blueprint is not None and blueprint.draft is not None
        self.model = None if _is_fused_predictor(model, blueprint) else model
        self.drafter = drafter
        if self.model is not None:
            self._check_model()
        if drafter is not None:
            self._check_drafter()
        self.tokenizers = self._differing_tokenizers(tokenizer, own_tokenizer)
        self.drafts = DraftSources(
            has_model=self.model is not None or drafter is not None or self.has_fused_draft,
            has_own_tokenizer=own_tokenizer is not None,
            generation_config=getattr(model, "generation_config", None),
        )

    def _check_model(self) -> None:
        if is_eagle_head(getattr(self.model, "config", None)):
            raise ValueError(f"This `assistant_model` {NOT_ALONE}")
        if not isinstance(self.model, PreTrainedModel | ForwardHooks):
            raise TypeError(
                "`assistant_model` must be one of our models, a subclass of NxDGenerationMixin or a transformers "
                f"model; got {type(self.model).__name__}. Load a name with `from_pretrained`, and wrap "
                "optimum-neuron's model with `from_optimum`."
            )
        if self.has_fused_draft:
            raise ValueError("`assistant_model` cannot be used: the model has its own, compiled in with `draft_model`.")
        check_same_input(getattr(self.target, "config", None), getattr(self.model, "config", None))
        if isinstance(self.model, PreTrainedModel) and is_predictor(self.model.config):
            raise ValueError(
                "This `assistant_model` reads the target's cache and hidden state, so it has to be part of the "
                "target's graphs. Pass it as `draft_model` when you compile the target."
            )

    def _check_drafter(self) -> None:
        drafter = self.drafter
        if self.model is not None or self.has_fused_draft:
            raise ValueError("`drafter` and a draft model are two drafters. Leave out one of them.")
        if isinstance(drafter, type) and issubclass(drafter, Drafter):
            raise TypeError(f"`drafter` must be an instance: pass `{drafter.__name__}()`.")
        if not (isinstance(drafter, Drafter) or is_generator(drafter) or _is_factory(drafter)):
            raise TypeError(
                "`drafter` must be a Drafter, a transformers CandidateGenerator or a function without arguments "
                f"that makes one; got {type(drafter).__name__}. A model goes in `assistant_model`."
            )

    def _differing_tokenizers(self, target: Any, own: Any) -> tuple[Any, Any] | None:
        """The draft's and the target's, if drafts have to be translated."""
        if own is None:
            if not have_same_tokens(target, tokenizer_of(self.model)):
                raise ValueError(
                    "The draft has another tokenizer than the target. Pass both to generate(), as `tokenizer` and "
                    "`assistant_tokenizer`."
                )
            return None
        if self.model is None:
            raise ValueError("`assistant_tokenizer` needs an `assistant_model`. A fused draft shares the target's.")
        if getattr(getattr(self.target, "config", None), "is_encoder_decoder", False):
            raise ValueError("`assistant_tokenizer` is only for decoder-only models. Choose a draft of this family.")
        if target is None:
            raise ValueError("`assistant_tokenizer` needs the target's too: pass `tokenizer=` to generate().")
        _check_tokenizer("tokenizer", target, getattr(self.target, "tokenizer", None))
        _check_tokenizer("assistant_tokenizer", own, tokenizer_of(self.model))
        if own is target or token_bytes_of(own).pieces == token_bytes_of(target).pieces:
            return None
        return own, target


def _check_tokenizer(name: str, given: Any, models_own: Any) -> None:
    if not hasattr(given, "get_vocab"):
        raise TypeError(f"`{name}` must be a transformers tokenizer; got {type(given).__name__}.")
    if not have_same_tokens(given, models_own):
        raise ValueError(f"`{name}` is not the tokenizer that its model came with. Are the two swapped?")


def _is_fused_predictor(model: Any, blueprint: Any) -> bool:
    """A predictor is always passed to transformers' generate(), and such a call should run here unchanged."""
    if blueprint is None or not blueprint.has_predictor or not hasattr(model, "pre_projection"):
        return False
    ours = blueprint.draft.read("pre_projection.weight").float()
    theirs = model.pre_projection.weight.cpu().float()
    return ours.shape == theirs.shape and ours.allclose(theirs, rtol=0.01, atol=1e-6)


def _is_factory(value: Any) -> bool:
    if not callable(value) or hasattr(value, "generate"):
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    return True
