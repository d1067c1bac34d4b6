"""`nxd-generation export`"""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..compile_flags import add_compile_flags
from ..flags import YES_OR_NO, Flag, add_flags
from ..terminal import say, warn
from . import serve

SUMMARY = "Compile a model and save it. With --backend neuron, that needs the Neuron SDK but no chip."
FLAGS = (
    Flag("task", "as in optimum-cli; both mean the same", choices=("auto", "text-generation")),
    Flag("push_to_hub", "then upload it to this repository on the Hugging Face Hub", metavar="REPO"),
    Flag("private", "whether that repository is private", "as it is, or as the Hub makes it", action=YES_OR_NO),
)


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, FLAGS)
    add_compile_flags(parser, {"backend": "auto, which here is neuron with the SDK alone"})


def run(args: Namespace) -> int:
    from ...backends.select import describe_missed_target, missed_target, select_backend
    from ...generation.classes import model_class
    from ...loading import sharing
    from ...loading.saved import check_destination
    from ..loading import neuron_config, open_source

    began = time.perf_counter()
    folder = Path(args.output).expanduser()
    check_destination(folder)
    if args.private is not None and args.push_to_hub is None:
        raise ValueError("--private is about a repository on the Hub. Add --push_to_hub REPO, or leave it out.")
    backend = select_backend(args.backend, to_export=True)
    source = open_source(args)
    config = neuron_config(args, source)
    repository = None
    if args.push_to_hub is not None and sharing.is_first_process():
        sharing.check_folder(folder)
        repository = sharing.Repository(args.push_to_hub, args.private)
    model = model_class(source)(source, config, backend, load=False)
    model.save_pretrained(args.output)
    say(f"Saved {args.output} for `{model.backend}` in {time.perf_counter() - began:.1f} s.")
    say(_describe_slots(model.neuron_config, model.config))
    if target := missed_target(args.backend, model.backend, model.neuron_config.target):
        warn(describe_missed_target(target, args.output))
    if repository is not None:
        say(f"Pushed {repository.upload(folder, lambda: type(model).__name__)}")
    return 0


def _describe_slots(config: Any, model_config: Any) -> str:
    """How many requests a server would answer at once, and the flags for what else it would want."""
    wanted = []
    if config.batch_size == 1:
        slots = "It has 1 slot, so a server would answer one request at a time."
        wanted.append(f"--batch_size {serve.CONFIG_DEFAULTS['batch_size']}")
    else:
        slots = f"It has {config.batch_size} slots."
    wanted += [f"--{name}" for name in serve.server_graphs(model_config) if not getattr(config, name)]
    return f"{slots} For serving, export with {' '.join(wanted)}." if wanted else slots
