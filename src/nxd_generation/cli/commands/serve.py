"""`nxd-generation serve`"""

import dataclasses
import importlib
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...messages import check_integer
from ...server.settings import ServerSettings
from ..compile_flags import UNUSED_GRAPHS, add_compile_flags
from ..environment import OWN_PREFIX
from ..flags import Flag, add_flags, given, names_of, warn_about_idle_flags
from ..generation_flags import BEAM_OPTIONS, CHECKPOINT_FIRST, add_generation_flags
from ..terminal import needing_extra, say
from ..vllm_flags import add_vllm_flags, apply_vllm_flags

if TYPE_CHECKING:
    from ...server.worker import Worker

SUMMARY = "Run an OpenAI-compatible server."
SERVER_GRAPHS = {"token_masks": True, "prompt_scoring": True}
CONFIG_DEFAULTS = {"batch_size": 8, **SERVER_GRAPHS}

ADDRESS_FLAGS = (
    Flag("host", "the address to listen on; 127.0.0.1 is this machine only", default="127.0.0.1"),
    Flag("port", "the port to listen on; 0 takes a free one", type=int, default=8000, metavar="N"),
)
# Each sets the field of ServerSettings of the same name.
SETTING_FLAGS = (
    Flag("served_model_name", "what clients call the model", nargs="+", metavar="NAME"),
    Flag("api_key", "what clients must send; NXD_API_KEY hides it from other users", nargs="+", metavar="KEY"),
    Flag("max_body_bytes", "larger requests get a 413", type=int, metavar="N"),
    Flag("max_image_bytes", "room beside that for a request's pictures, in base64", type=int, metavar="N"),
    Flag("max_audio_bytes", "the same for an upload of audio", type=int, metavar="N"),
    Flag("max_audio_seconds", "longer recordings are refused", type=int, metavar="N"),
    Flag("max_n", "the most sequences in one request", type=int, metavar="N"),
    Flag("max_queue", "sequences that may wait for a slot; more get a 429", type=int, metavar="N"),
    Flag("prefill_budget", "prompt tokens between two decode steps", type=int, metavar="N"),
    Flag("drain_seconds", "how long SIGTERM waits for open requests", type=int, metavar="N"),
    Flag("lora_folder", "let clients load the adapters inside this folder, and unload any", "off", metavar="FOLDER"),
    Flag("request_log", "the form of each request's line on standard error", choices=("text", "json", "none")),
)
# Their first word sets that field, and the rest this one.
SEVERAL_WORDS = {"served_model_name": "other_model_names", "api_key": "other_api_keys"}
_LOWEST = {
    "max_body_bytes": 1,
    "max_n": 1,
    "max_queue": 0,
    "prefill_budget": 1,
    "drain_seconds": 0,
    "max_image_bytes": 0,
    "max_audio_bytes": 1,
    "max_audio_seconds": 1,
}
IDLE_FLAGS = {name: UNUSED_GRAPHS[name] for name in ("inputs_embeds", "output_hidden_states", "output_attentions")}
OPTION_DEFAULTS = {
    "max_new_tokens": "16 for a completion and the rest of the slot for a chat",
    "top_k": 0,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = f"{parser.epilog} Each flag can also be a variable, such as {OWN_PREFIX}PORT or {OWN_PREFIX}MODEL."
    settings = {**dataclasses.asdict(ServerSettings()), "served_model_name": "MODEL"}
    add_flags(parser.add_argument_group("serving"), (*ADDRESS_FLAGS, *SETTING_FLAGS), settings)
    # A server refuses a system message and beams. `--num_beams 1` overrides a checkpoint's own.
    add_generation_flags(
        parser,
        f"For what a request leaves out. {CHECKPOINT_FIRST}",
        OPTION_DEFAULTS,
        hidden=("system", "num_beams"),
        omitted=(*BEAM_OPTIONS, "tools", "tool_choice", "adapter_names"),
    )
    add_compile_flags(parser, CONFIG_DEFAULTS, hidden=IDLE_FLAGS, loads=True)
    add_vllm_flags(parser)


def run(args: Namespace) -> int:
    with needing_extra("server", "The server"):
        from ...server.running import is_loopback, listen, serve, url_of

    worker = make_worker(args)
    listener = listen(args.host, args.port)
    url = url_of(listener)

    def on_listening() -> None:
        if not is_loopback(listener) and worker.settings.api_key is None:
            say(f"Anyone who can reach {url} can use this server. Set --api_key or NXD_API_KEY.")
        say(f"Listening on {url}; /health answers 200 once the model is ready.")

    def on_ready() -> None:
        say(_describe_slots(worker.num_slots))
        say(f"Serving {worker.settings.served_model_name} at {url}/v1")

    serve(worker, listener, on_listening, on_ready)
    return 0


def make_worker(args: Namespace) -> "Worker":
    """Checks the flags now. The model loads when the worker starts."""
    from ...backends.distributed import count_processes
    from ...modeling.families import takes_audio
    from ...server.worker import Worker
    from ..answering import Answerer
    from ..loading import open_source

    apply_vllm_flags(args)
    warn_about_idle_flags(args, IDLE_FLAGS)
    if args.system is not None:
        raise ValueError("--system does not apply to a server, whose clients send their own messages.")
    if args.num_beams not in (None, 1):
        raise ValueError("A server does not do beam search. Leave out --num_beams.")
    settings = _read_settings(args)
    source = open_source(args)
    answerer = Answerer(args, source, batch_size=CONFIG_DEFAULTS["batch_size"], **server_graphs(source.config))
    if answerer.requests.base_options.num_beams > 1:
        raise ValueError("The checkpoint's `num_beams` would hold up a server's other requests. Pass --num_beams 1.")
    if takes_audio(source.config):
        importlib.import_module("...speech.audio", __package__)  # it says what to install
    if answerer.config.tp_degree > 1 and count_processes() > 1:
        raise ValueError("The server cannot run under torchrun. Start it as one process, with the same flags.")
    return Worker(lambda: (answerer.model, answerer.options), settings)


def server_graphs(model_config: Any) -> dict[str, bool]:
    """An encoder's input has no log-probabilities to echo."""
    return {"token_masks": True} if model_config.is_encoder_decoder else SERVER_GRAPHS


def _read_settings(args: Namespace) -> ServerSettings:
    key = os.environ.get("NXD_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    values: dict[str, Any] = {"served_model_name": args.model, "api_key": key}
    values |= given(args, names_of(SETTING_FLAGS))
    for name, words in given(args, SEVERAL_WORDS).items():
        values |= {name: words[0], SEVERAL_WORDS[name]: tuple(words[1:])}
    if args.lora_folder is not None:
        values["lora_folder"] = _existing_folder(args.lora_folder)
    settings = ServerSettings(**values)
    for name, _ in args.lora_modules or ():
        if name in settings.model_names:
            raise ValueError(f"{name!r} in --lora_modules is the name of the model itself. Choose another.")
    for name, low in _LOWEST.items():
        check_integer(f"--{name}", getattr(settings, name), low)
    if settings.api_key is not None and not all(key.strip() for key in (settings.api_key, *settings.other_api_keys)):
        raise ValueError("The API key is empty. Give one, or leave out --api_key and unset NXD_API_KEY.")
    return settings


def _existing_folder(name: str) -> str:
    folder = Path(name).expanduser()
    if not (name and folder.is_dir()):
        raise NotADirectoryError(f"--lora_folder must be a folder that exists; got {name!r}.")
    return str(folder.resolve())


def _describe_slots(count: int) -> str:
    if count > 1:
        return f"The model has {count} slots, so it answers up to {count} requests at once."
    return (
        "The model has 1 slot, so it answers one request at a time. "
        f"To batch them, export it or serve it with --batch_size {CONFIG_DEFAULTS['batch_size']}."
    )
