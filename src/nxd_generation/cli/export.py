"""`nxd-generation export`"""

import time
from argparse import Namespace
from pathlib import Path

from ..generation.model import NeuronModelForCausalLM
from ..generation.saved import check_destination
from .loading import hub_options, model_id, neuron_config, say


def run(args: Namespace) -> None:
    began = time.perf_counter()
    check_destination(Path(args.output).expanduser())
    model = NeuronModelForCausalLM.export(
        model_id(args), neuron_config(args), backend=args.backend, **hub_options(args)
    )
    model.save_pretrained(args.output)
    say(f"Saved {args.output} for `{model.backend}` in {time.perf_counter() - began:.1f} s.")
