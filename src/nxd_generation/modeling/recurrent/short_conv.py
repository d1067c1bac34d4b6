"""LFM2's gated short convolution."""

from torch import Tensor, nn

from ..sharding import split
from .mixer import Convolution, Mixer, Place


class ShortConv(Mixer):
    """Each rank has some of the channels."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        size = place.original.conv.in_channels
        channels = split(size, place.ops.degree, place.rank)
        self.in_proj = nn.ModuleList(place.linear("in_proj", channels.shifted(index * size)) for index in range(3))
        self.convolution = Convolution(place.child("conv"), [channels])
        self.out_proj = place.linear("out_proj", inputs=channels)

    def mix(self, hidden: Tensor) -> Tensor:
        input_gate, output_gate, x = (projection(hidden) for projection in self.in_proj)
        return self.out_proj(output_gate * self.convolution(input_gate * x).to(hidden.dtype))
