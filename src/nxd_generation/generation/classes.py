"""Which class runs a checkpoint."""

from ..loading.sources import ModelSource
from .image_text import NeuronModelForImageTextToText
from .model import NeuronModelForCausalLM
from .pretrained import NeuronPreTrainedModel, kind_of
from .seq2seq import NeuronModelForSeq2SeqLM
from .speech import NeuronModelForSpeechSeq2Seq

_CLASSES = (NeuronModelForCausalLM, NeuronModelForImageTextToText, NeuronModelForSeq2SeqLM, NeuronModelForSpeechSeq2Seq)


def model_class(source: ModelSource) -> type[NeuronPreTrainedModel]:
    return next(each for each in _CLASSES if each._kind == kind_of(source))
