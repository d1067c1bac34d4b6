"""int8 weights with one scale for each output channel. Lossy."""

from pathlib import Path

import torch
from torch import Tensor

from .checkpoint import INT8, SCALE, Checkpoint, View
from .families import family_of
from .sharding import Source

_BLOCK = 2**20  # elements at a time, so that no float32 copy of a whole matrix is ever held


class Quantized(View):
    """Beside each matrix `name` it has `name_int8` and `name_scale`, unless the checkpoint already holds those."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__(checkpoint)
        self._dtype, self._family = dtype, family_of(checkpoint.config)
        self._stacks: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        if name in self._stacks:
            return self._stacks[name]
        tensor = self._read(name)
        if ".experts." in name and tensor.ndim > name.endswith(INT8) + 1:  # each expert will ask for it
            self._stacks = dict([*self._stacks.items(), (name, tensor)][-6:])
        return tensor

    def _read(self, name: str) -> Tensor:
        matrix = name.removesuffix(INT8).removesuffix(SCALE)
        if matrix == name or self.whole.holds(name):
            return self.whole.read(name)
        weight, is_transposed = self.whole.read(matrix), self._family.is_transposed(matrix)
        rows = (weight.mT if is_transposed else weight).flatten(0, -2)
        step = max(1, _BLOCK // rows.shape[1])
        peaks = torch.cat([block.abs().amax(1) for block in rows.split(step)]).float()
        # Rounded first, since the graphs hold it in the model's type.
        scale = (peaks / 127).clamp(min=torch.finfo(self._dtype).tiny).to(self._dtype)
        if name.endswith(SCALE):
            return scale.reshape(*weight.shape[:-2], -1)
        steps = torch.empty(rows.shape, dtype=torch.int8)
        for out, block, unit in zip(steps.split(step), rows.split(step), scale.split(step), strict=True):
            out.copy_((block.float() / unit[:, None].float()).round_().clamp_(-127, 127))
        return steps.reshape(weight.mT.shape).mT if is_transposed else steps.reshape(weight.shape)

    def needs(self, sources: list[Source]) -> list[Source]:
        """What it reads from the checkpoint to provide `sources`."""
        held = [source for source in sources if self.holds(source.name) or not source.name.endswith((INT8, SCALE))]
        made = [source for source in sources if source.name.endswith(INT8) and not self.holds(source.name)]
        return held + [Source(source.name.removesuffix(INT8), source.shape) for source in made]

    def rewritten(self, folder: Path) -> None:
        self.whole.rewritten(folder)

    def dequantized(self, name: str) -> Tensor:
        """The float32 matrix that the graphs in effect multiply by."""
        scale = self.read(name + SCALE).float()
        return self.read(name + INT8) * scale.unsqueeze(-2 if self._family.is_transposed(name) else -1)
