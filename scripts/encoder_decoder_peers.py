"""Times Whisper and BART on `cpu` beside transformers and CTranslate2, all in float32, from input to last token.

    pip install ctranslate2 ".[audio]"    # and espeak-ng, which speaks the recordings
    python scripts/encoder_decoder_peers.py [speech] [summary] [--runs N]

The engines take turns. Each run has an input of its own, since a slot would not encode the same one twice.
"""

import argparse
import io
import subprocess
import tempfile
from pydoc_data.topics import topics
from typing import Any

import ctranslate2
import torch
import transformers
from in_turns import Engine, compare

from nxd_generation import NeuronModelForSeq2SeqLM, NeuronModelForSpeechSeq2Seq
from nxd_generation.speech.audio import SAMPLE_RATE, read_audio

WHISPER, WHISPER_DRAFT, BART = "openai/whisper-small", "openai/whisper-tiny", "facebook/bart-large-cnn"
SOURCE_TOKENS = 600
SPEECH = (
    "The city council voted on {day} to replace the old river bridge, which has been closed to heavy traffic since an "
    "inspection found cracks in two of its piers. The new bridge will take three years to build. It will have a lane "
    "for buses and a path for cyclists. Shop owners on the east bank say that the closure has already cost them a "
    "third of their trade, and they have asked for a ferry until the work is done."
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TOPICS = ("types", "execmodel", "objects", "import", "comparisons", "calls", "assignment")  # of Python's reference


def converted(name: str, folder: str) -> str:
    return ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)


def speech_engines(folder: str) -> tuple[dict[str, Engine], list[Any]]:
    """Greedy, on 25 seconds of speech, with the features worked out inside the timing."""
    shapes = {"batch_size": 1, "torch_dtype": "float32"}
    kind = NeuronModelForSpeechSeq2Seq
    ours = kind.from_pretrained(WHISPER, kind.get_neuron_config(WHISPER, **shapes), "cpu")
    config = kind.get_neuron_config(WHISPER, speculation_length=5, **shapes)
    drafted = kind.from_pretrained(WHISPER, config, "cpu", draft_model=WHISPER_DRAFT)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    peer = ctranslate2.models.Whisper(converted(WHISPER, folder), compute_type="float32", intra_threads=threads())
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def features(samples: Any) -> torch.Tensor:
        return ours.feature_extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features

    def generating(model: Any) -> Engine:
        return lambda samples: model.generate(features(samples), language="en")[0].tolist()

    def run_peer(samples: Any) -> list[int]:
        view = ctranslate2.StorageView.from_array(features(samples).numpy())
        return peer.generate(view, [prompt], beam_size=1)[0].sequences_ids[0]

    def speak(day: str) -> Any:
        recording = subprocess.check_output(["espeak-ng", "--stdout", "-s", "185", SPEECH.format(day=day)])
        return read_audio(io.BytesIO(recording), max_seconds=30)

    engines = {"ours": generating(ours), "ours with a draft": generating(drafted)}
    return engines | {"transformers": generating(reference), "CTranslate2": run_peer}, [speak(day) for day in DAYS]


def summary_engines(folder: str) -> tuple[dict[str, Engine], list[Any]]:
    """The checkpoint's own settings: 4 beams, no repeated trigram, and from 56 to 142 tokens."""
    ours = NeuronModelForSeq2SeqLM.from_pretrained(BART, backend="cpu", dtype=torch.float32)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(BART, dtype=torch.float32)
    peer = ctranslate2.Translator(converted(BART, folder), compute_type="float32", intra_threads=threads())
    tokenizer = ours.tokenizer
    limits = {"min_decoding_length": 55, "max_decoding_length": 141}

    def generating(model: Any) -> Engine:
        return lambda ids: model.generate(torch.tensor([ids]))[0, 1:-1].tolist()

    def run_peer(ids: list[int]) -> list[int]:
        source = [tokenizer.convert_ids_to_tokens(ids)]
        (result,) = peer.translate_batch(source, beam_size=4, no_repeat_ngram_size=3, length_penalty=2, **limits)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    texts = [" ".join(topics[topic].split()) for topic in TOPICS]
    inputs = [tokenizer.encode(text, truncation=True, max_length=SOURCE_TOKENS) for text in texts]
    return {"ours": generating(ours), "transformers": generating(reference), "CTranslate2": run_peer}, inputs


def threads() -> int:
    return torch.get_num_threads()


def main() -> None:
    jobs = {"speech": speech_engines, "summary": summary_engines}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="|".join(jobs))
    parser.add_argument("--runs", type=int, default=5, choices=range(1, len(DAYS)))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(job, flush=True)
            compare(*jobs[job](folder), args.runs)


if __name__ == "__main__":
    main()
