"""Lowers a graph to the HLO that Neuron's compiler would get, with no weights and no chip."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...graphs.base import Graph
from ...graphs.blueprint import Blueprint
from ...graphs.model import StaticModel
from ...modeling.layers import frozen, stored_type
from ...ops import ChipOps, constant
from ..signature import Signature
from .costs import Lowered, Role
from .runtime import XLAC, assign, device, trace


def custom_call(target: str, x: Tensor, width: int, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    shapes = [[*x.shape[:-1], width]] * len(dtypes)
    return XLAC._xla_custom_call([x], target, shapes, list(dtypes), False, str(width), 1, {})


class LoweringOps(ChipOps):
    """Emits Neuron's custom calls and collectives. Such a graph can be read but not run."""

    collectives_issued = 0

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = custom_call("AwsNeuronTopK", x, k, [x.dtype, torch.int32])
        return values, self.in_range(indices, x)

    def argmax(self, x: Tensor) -> Tensor:
        (index,) = custom_call("AwsNeuronArgMax", x, 1, [torch.int32])
        return self.in_range(index, x)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        operands = [x, gain, constant(epsilon, x)]
        return XLAC._xla_custom_call(operands, "AwsNeuronRmsNorm", [list(x.shape)], [x.dtype], False, "", 1, {})[0]

    # torch-xla's own wrappers drop a collective when they see one process.
    def all_reduce(self, x: Tensor) -> Tensor:
        if self.degree == 1:
            return x
        self.collectives_issued += 1
        return XLAC._xla_all_reduce("sum", x, 1.0, [list(range(self.degree))], True)

    def all_gather(self, x: Tensor) -> Tensor:
        if self.degree == 1:
            return x
        self.collectives_issued += 1
        return XLAC._xla_all_gather(x, x.ndim - 1, self.degree, [list(range(self.degree))], False, None, None)


def placeholder(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An XLA tensor with no memory behind it."""
    from torch_xla.core.xla_builder import create_placeholder_tensor

    device()  # starts the runtime
    return create_placeholder_tensor(tuple(like.shape), dtype or like.dtype)


def use_placeholders(module: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace every parameter and buffer. Parameters that are still on the meta device get `dtype`."""
    for name, parameter in list(module.named_parameters()):
        own = stored_type(parameter, dtype) if dtype and parameter.is_meta else None
        assign(module, name, frozen(placeholder(parameter, own)))
    for name, buffer in list(module.named_buffers()):
        assign(module, name, placeholder(buffer))


def lower(module: nn.Module, inputs: Sequence[Tensor]) -> str:
    """The HLO of one call of a module whose tensors are on the XLA device."""
    arguments = [placeholder(tensor) for tensor in inputs]
    return lower_call(module, partial(module, *arguments)).hlo


class Lowering:
    """One rank of a model, whose graphs can be lowered one at a time."""

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        self._blueprint = blueprint
        self._ops = LoweringOps(config.tp_degree)
        self.model = StaticModel(blueprint, self._ops, config.torch_dtype)
        use_placeholders(self.model, config.torch_dtype)

    def lower(self, graph: Graph) -> Lowered:
        signature = Signature(graph, self._blueprint)
        inputs = [placeholder(tensor) for tensor in signature.example_inputs()]
        with _LayerCollectives(self._ops) as collectives:
            lowered = lower_call(self.model, partial(signature.call, self.model, inputs))
        return lowered._replace(layer_collectives=collectives.count)


def lower_call(module: nn.Module, forward: Callable[[], Iterable[Tensor]]) -> Lowered:
    """`forward`, with the parameters of `module` for its weights and the buffers for its state."""
    try:
        outputs, updates = trace(module, forward)
        results = [*outputs, *updates.values()]
        hlo = XLAC._get_xla_tensors_hlo(results)
        ids, _ = XLAC._get_tensors_xla_device_data_node(results)  # in the order of the HLO's parameters
    finally:
        # Each collective hangs on the one before it, which would drag this graph into the next.
        XLAC._set_all_reduce_token(XLAC._xla_get_default_device(), None)

    id_of = XLAC._xla_get_tensor_id
    roles = {id_of(weight): Role.WEIGHT for weight in module.parameters()}
    roles |= {id_of(state): Role.STATE for state in module.buffers()}
    replaced = {index: id_of(module.get_buffer(name)) for index, name in enumerate(updates, len(outputs))}
    aliases = {index: ids.index(state) for index, state in replaced.items() if state in ids}
    return Lowered(hlo, [roles.get(each, Role.OTHER) for each in ids], aliases)


class _LayerCollectives(ExitStack):
    """Counts the collectives that `ops` issues inside some module's call. The sampler is no module."""

    def __init__(self, ops: LoweringOps) -> None:
        super().__init__()
        self.count = 0
        self._ops = ops
        self._depth = 0
        self._issued_before = 0
        self.enter_context(register_module_forward_pre_hook(self._enter))
        self.enter_context(register_module_forward_hook(self._leave))

    def _enter(self, *_: object) -> None:
        if not self._depth:
            self._issued_before = self._ops.collectives_issued
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.count += self._ops.collectives_issued - self._issued_before
