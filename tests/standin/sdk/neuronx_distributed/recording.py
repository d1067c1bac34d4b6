"""Records rank 0's operations once. A replay sees only that list, so no Python of the model runs on the "chip"."""

import functools
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map


@dataclass(frozen=True)
class Value:
    key: object  # a name for an input, a weight or a state; a number for a result


@dataclass(frozen=True)
class Enum:
    name: str


class Recorder(TorchDispatchMode):
    def __init__(self, named):
        super().__init__()
        self.steps, self.held = [], list(named.values())  # held, so that no id is used twice
        self.values = {id(tensor): Value(name) for name, tensor in named.items()}
        self.owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in named.items()}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable and (name := self.owners.get(args[0].untyped_storage().data_ptr())):
            raise RuntimeError(f"{name} is changed in place; rebind a buffer to an out-of-place result")
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the trace reads a tensor's value, and would keep only the example's branch")
        return self.add(str(op), op, args, kwargs or {})

    def _describe(self, x):
        if isinstance(x, torch.layout | torch.memory_format):  # they do not pickle
            return Enum(str(x).removeprefix("torch."))
        return self.values.get(id(x), x) if isinstance(x, torch.Tensor) else x

    def add(self, label, function, args, kwargs):
        arguments = tree_map(self._describe, (args, kwargs))
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            self.values[id(tensor)] = Value(len(self.held))
            self.held.append(tensor)
        self.steps.append((label, arguments, [self.values[id(tensor)] for tensor in tree_leaves(result)]))
        return result


def leaf(function, *args):
    """Record a call of one of the stand-in's own functions as one step."""
    recorder = _get_current_dispatch_mode()
    with _disable_current_modes():
        return recorder.add(function, function, args, {}) if recorder else function(*args)


def _indices(name, args):
    """Each index tensor of an operation, with the length that it must stay within."""
    if name in ("gather", "scatter", "scatter_add", "index_select"):
        return [(args[2], args[0].shape[args[1]])]
    if name in ("index", "index_put"):
        return [(index, size) for index, size in zip(args[1], args[0].shape, strict=False) if index is not None]
    return [(args[1], len(args[0]))] if name == "embedding" else []


def replay(steps, values):
    """Run the steps on `values`, a dict by key, which gains every result."""
    for label, arguments, results in steps:
        args, kwargs = _fill(arguments, values)
        function = label
        if isinstance(label, str):
            function = functools.reduce(getattr, label.split("."), torch.ops)
            for index, size in _indices(label.split(".")[1], args):
                if index.min() < 0 or index.max() >= size:
                    raise RuntimeError(f"Failed to execute the model, status 1006: {label} has an index out of range")
        output = function(*args, **kwargs)
        for value, tensor in zip(results, [output] if isinstance(output, torch.Tensor) else output, strict=True):
            values[value.key] = tensor


def _fill(item, values):
    if isinstance(item, list | tuple):
        return [_fill(each, values) for each in item]
    if isinstance(item, dict):
        return {key: _fill(each, values) for key, each in item.items()}
    if isinstance(item, Enum):
        return getattr(torch, item.name)
    return values[item.key] if isinstance(item, Value) else item
