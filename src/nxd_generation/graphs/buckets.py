"""The sizes that graphs are compiled for. A call runs in the smallest bucket that holds it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config import NxDNeuronConfig
from ..modeling.families import takes_audio
from ..modeling.state import DEFAULT_CHUNK
from ..modeling.vision.towers import max_patches
from .blueprint import Blueprint

DECODER_PROMPT_WIDTH = 32  # behind an encoder, a prompt is mostly a few tokens


class Buckets(NamedTuple):
    """Each list is in ascending order."""

    widths: Sequence[int]  # of a prefill chunk
    contexts: Sequence[int]  # cache positions read
    batches: Sequence[int]  # rows of a decode step
    minimise_graphs: bool = False  # leave out the graphs that save the least padding
    encoder_widths: Sequence[int] = ()
    vision_widths: Sequence[int] = ()  # in patches

    def resolve(self, blueprint: Blueprint) -> "Buckets":
        """The config's buckets, with these as the defaults. All but the widths always end at the full size."""
        config = blueprint.config
        widths = self.widths
        if blueprint.encoder_length and self.minimise_graphs and not config.prefill_chunk_size:
            widths = [DECODER_PROMPT_WIDTH]
        longest_prompt = config.max_context_length or config.sequence_length
        chunk = min(config.prefill_chunk_size or max(widths), longest_prompt)
        return self._replace(
            widths=config.prefill_buckets or _up_to(widths, chunk),
            contexts=_up_to(config.cache_buckets or self.contexts, config.sequence_length),
            batches=_up_to(config.batch_buckets or self.batches, config.batch_size),
            encoder_widths=self._encoder_widths(blueprint),
            vision_widths=self._vision_widths(blueprint),
        )

    def _encoder_widths(self, blueprint: Blueprint) -> list[int]:
        length = blueprint.encoder_length
        if not length:
            return []
        if takes_audio(blueprint.checkpoint.config):
            return [length]
        if blueprint.config.encoder_buckets:
            return _up_to(blueprint.config.encoder_buckets, length)
        if self.minimise_graphs:
            return _up_to([max(length // 4, 128)], length)
        # An encoder's work grows with its width, so these lie closer together than the powers of two.
        return _up_to(
            [16, 32, 64, 96, 128, 192, *(step << shift for shift in range(6, 15) for step in (4, 5, 6, 7))], length
        )

    def _vision_widths(self, blueprint: Blueprint) -> Sequence[int]:
        image_format = blueprint.image_format
        if image_format is None:
            return []
        if image_format.tile or blueprint.config.vision_buckets:
            return blueprint.config.vision_buckets or [image_format.tile_patches]
        tokens = (256,) if self.minimise_graphs else (64, 128, 256, 384, 512, 768)
        return _up_to([count * image_format.merge**2 for count in tokens], max_patches(image_format, blueprint.config))


def few_buckets(config: NxDNeuronConfig) -> Buckets:
    """For compilers that take minutes a graph: at most 5 prefill and 3 decode graphs, and 4 to speculate."""
    length = config.sequence_length
    ratio = 2 if length <= 4096 else 4
    contexts = [size for size in (length // ratio**2, length // ratio) if size >= 512]
    return Buckets(widths=(128, DEFAULT_CHUNK), contexts=contexts, batches=(), minimise_graphs=True)


def fine_buckets(config: NxDNeuronConfig) -> Buckets:
    """For back ends where a graph costs next to nothing, and padding costs arithmetic."""
    powers = [2**exponent for exponent in range(20)]
    return Buckets(widths=(16, 32, 64, 128, 256), contexts=[size for size in powers if size >= 128], batches=powers)


def cover(count: int, widths: Sequence[int]) -> list[int]:
    """The widths of the calls that run `count` tokens soonest, widest first. `widths` are in ascending order.

    A call costs its width, and the narrowest width once more for reading the weights.
    """
    whole, rest = divmod(count, widths[-1])
    if not rest:
        return [widths[-1]] * whole
    options = [[next(width for width in widths if width >= rest)]]
    if narrower := [width for width in widths if width < rest]:
        options.append(cover(rest, narrower))
    return [widths[-1]] * whole + min(options, key=lambda calls: sum(calls) + len(calls) * widths[0])


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]
