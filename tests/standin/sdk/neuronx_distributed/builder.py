"""ModelBuilder v2."""

import copy
import inspect
import os
import re
from dataclasses import dataclass

import torch

from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.lowering import lower, use_placeholders
from nxd_generation.backends.xla.rules import apply_rules
from nxd_generation.backends.xla.runtime import assign

from .model import NxDModel
from .parallel_layers import NxDParallelState
from .recording import Recorder, Value, tree_leaves


@dataclass
class Graph:
    inputs: dict  # name: (shape, dtype)
    weights: dict  # path: (shape, dtype)
    states: dict  # the same, for the buffers that it rebinds
    steps: list
    outputs: list
    updates: dict  # path: Value
    hlo: str


def _specs(tensors):
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


class ModelBuilder:
    compiled = []  # noqa: RUF012  # the arguments of each compile(), for tests to read

    def __init__(self, model, weights_to_skip_layout_optimization=None):
        self.model, self.state, self.graphs = model, NxDParallelState.current, {}

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        parameters = inspect.signature(self.model.forward).parameters
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
            raise NotImplementedError("Methods with *args or **kwargs are not supported.")
        if any(p.default not in (p.empty, None) for p in parameters.values()):
            raise ValueError("Only None is allowed as a default value for parameters.")
        args = (args,) if isinstance(args, torch.Tensor) else args or ()
        inputs = dict(zip(parameters, args, strict=False)) | (kwargs or {})
        if not isinstance(args, tuple) or not all(isinstance(value, torch.Tensor) for value in inputs.values()):
            raise ValueError("args must be either None, a single tensor, or a tuple of tensors")
        if "." in tag or hasattr(torch.nn.Module, tag) or tag in self.graphs:
            raise KeyError(f"the tag {tag} is not a free ModuleDict key")
        if any(tensor.is_meta for tensor in self.model.state_dict().values()):
            raise RuntimeError("HLO generation failed: cannot copy out of meta tensor")
        self.graphs[tag] = self._record(inputs)
        return self

    def _record(self, inputs):
        weights, buffers = dict(self.model.named_parameters()), dict(self.model.named_buffers())
        if len(weights) != len(list(self.model.named_parameters(remove_duplicate=False))):
            raise RuntimeError("a tied weight has two names, and the graph would know only one")
        recorder = Recorder(inputs | weights | buffers)
        try:
            with torch.no_grad(), recorder:
                outputs = self.model(**inputs)
            rebound = {name: new for name, new in self.model.named_buffers() if new is not buffers[name]}
        finally:
            for name, buffer in buffers.items():
                assign(self.model, name, buffer)
        outputs = (outputs,) if isinstance(outputs, torch.Tensor) else outputs
        if type(outputs) is not tuple or len({id(x) for x in outputs if isinstance(x, torch.Tensor)}) != len(outputs):
            raise RuntimeError("return a tensor or a flat tuple of distinct tensors")
        states = _specs({name: buffers[name] for name in rebound})
        if states != _specs(rebound):
            raise RuntimeError("a buffer changes its shape or dtype")
        read = {x.key for _, arguments, _ in recorder.steps for x in tree_leaves(arguments) if isinstance(x, Value)}
        if read_only := read & buffers.keys() - rebound.keys():
            raise RuntimeError(f"read-only buffers may be zeroed as state: {sorted(read_only)}")

        lazy = copy.deepcopy(self.model)
        use_placeholders(lazy)
        return Graph(
            inputs=_specs(inputs),
            weights=_specs({name: weight for name, weight in weights.items() if name in read}),
            states=states,
            steps=recorder.steps,
            outputs=[recorder.values[id(tensor)] for tensor in outputs],
            updates={name: recorder.values[id(tensor)] for name, tensor in rebound.items()},
            hlo=lower(lazy, list(inputs.values())),
        )

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        if not self.graphs:
            raise ValueError("No traces available for compilation. Call trace() first.")
        if priority_model_key and priority_model_key not in self.graphs:
            raise ValueError(f"Invalid priority_model_key: {priority_model_key}")
        flags = compiler_args if isinstance(compiler_args, dict) else dict.fromkeys(self.graphs, compiler_args or "")
        if self.graphs.keys() - flags.keys():
            raise ValueError("Missing compiler args for buckets")
        try:
            for tag, graph in self.graphs.items():
                self._compile(graph, flags[tag], self.graphs.get(priority_model_key))
        except ValueError as error:
            raise RuntimeError("Compilation process failed") from error
        self.compiled.append({"priority": priority_model_key, "flags": flags, "workers": max_workers})
        model = NxDModel(self.state.world_size if self.state else 1)
        model.graphs, model.priority = dict(self.graphs), priority_model_key
        return model

    def _compile(self, graph, flags, priority):
        target, lnc = re.search(r"--target[ =](\w+)", flags), re.search(r"--lnc=(\d)", flags)
        if target and target[1] != os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"]:
            raise ValueError("the target differs from the platform that the SDK was imported for")
        if lnc and (int(lnc[1]) != self.state.lnc_size or (lnc[1] == "2" and target[1] != "trn2")):
            raise ValueError("NCC_EARG001: this logical core size does not suit the target or the parallel state")
        if "--optlevel" in flags or "--no-such-flag" in flags:
            raise ValueError("unrecognized arguments")
        if errors := [str(finding) for finding in apply_rules(parse_hlo(graph.hlo)) if finding.rule.is_error]:
            raise ValueError(errors[0])
        if not graph.states.keys() <= next(iter(self.graphs.values())).states.keys():
            raise ValueError("state is taken from the first graph, which does not update all of it")
        if priority and not graph.weights:
            raise ValueError("Weight name to index mapping is empty")
        if priority and not graph.weights.keys() <= priority.weights.keys():
            raise ValueError("the layout transformer loads only the weights that the priority graph reads")
