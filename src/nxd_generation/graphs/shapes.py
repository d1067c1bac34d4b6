"""Which graphs a model gets, and which of them serves a call."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config import NxDNeuronConfig

EMBEDS_WIDTH = 128
SCORE_WIDTH = 64  # it computes the logits of every column


class GraphShape(NamedTuple):
    kind: str  # prefill, decode, verify, fused, draft_prefill, embeds_prefill, score or copy
    batch: int
    width: int  # tokens a row
    context: int  # cache positions read

    @property
    def is_prefill(self) -> bool:
        return self.kind in ("prefill", "draft_prefill", "embeds_prefill", "score")

    @property
    def drafts(self) -> int:
        return 0 if self.is_prefill else self.width - 1

    def is_chained(self, config: NxDNeuronConfig) -> bool:
        """Whether this graph may be launched before its last call's result is read."""
        return config.async_mode and self.kind == "decode"

    @property
    def name(self) -> str:
        return f"{self.kind}_b{self.batch}_w{self.width}_c{self.context}"


class Buckets(NamedTuple):
    prefill: Sequence[int]
    cache: Sequence[int]
    batch: Sequence[int]
    draft_prefill: int = 0  # how many of the prefill widths a fused draft gets, narrowest first; 0 for all
    is_sparing: bool = False  # the graph that copies a slot takes the place of a prefill graph


def few_buckets(config: NxDNeuronConfig) -> Buckets:
    """For compilers that take minutes a graph: at most 5 prefill and 3 decode graphs, and 4 to speculate."""
    length = config.sequence_length
    ratio = 2 if length <= 4096 else 4
    return Buckets((128, 512), [size for size in (length // ratio**2, length // ratio) if size >= 512], (), 1, True)


def fine_buckets(config: NxDNeuronConfig) -> Buckets:
    """For back ends where a graph costs next to nothing, and padding costs arithmetic."""
    powers = [2**exponent for exponent in range(20)]
    return Buckets((16, 32, 64, 128, 256), [size for size in powers if size >= 128], powers)


def plan_graphs(
    config: NxDNeuronConfig, defaults: Buckets, is_fused: bool = False, has_draft_cache: bool = False
) -> list[GraphShape]:
    """Every graph of a model. The first updates all state and reads every weight, as Neuron requires."""
    chunk = min(config.prefill_chunk_size or max(defaults.prefill), config.max_context_length or config.sequence_length)
    widths = config.prefill_buckets or _up_to(defaults.prefill, chunk)
    contexts = _up_to(config.cache_buckets or defaults.cache, config.sequence_length)
    batches = _up_to(config.batch_buckets or defaults.batch, config.batch_size)

    k = config.speculation_length
    steps = [("fused", k), ("decode", 1)] if is_fused else [("decode", 1)] + [("verify", k)] * (k > 0)
    graphs = [
        GraphShape(kind, batch, width, context) for kind, width in steps for batch in batches for context in contexts
    ]
    for width in widths:
        roomy = [context for context in contexts if context >= width]
        # A narrow graph serves short prompts and the tails of long ones, so two contexts are enough.
        chosen = roomy if width == widths[-1] else sorted({roomy[0], roomy[-1]})
        if defaults.is_sparing and config.batch_size > 1 and len(chosen) == 3:
            chosen = chosen[1:]
        graphs += [GraphShape("prefill", 1, width, context) for context in chosen]
    if config.batch_size > 1:
        graphs.append(GraphShape("copy", 1, 1, contexts[-1]))
    if config.inputs_embeds:
        graphs.append(GraphShape("embeds_prefill", 1, min(EMBEDS_WIDTH, widths[-1]), contexts[-1]))
    if config.prompt_scoring:
        graphs.append(GraphShape("score", 1, min(SCORE_WIDTH, contexts[-1]), contexts[-1]))
    if config.assistant_early_exit:
        # It is chosen call by call, so other drafters need a graph too. One context keeps the count down.
        graphs += [GraphShape("verify", batch, k, contexts[-1]) for batch in batches]
    if has_draft_cache:
        narrowest = widths[: defaults.draft_prefill or None]
        graphs += [GraphShape("draft_prefill", 1, width, contexts[-1]) for width in narrowest]
    return graphs


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]


class GraphTable:
    """Finds the smallest graph for a call."""

    def __init__(self, shapes: Sequence[GraphShape]) -> None:
        self._by_kind: dict[str, list[GraphShape]] = {}
        for shape in sorted(shapes):
            self._by_kind.setdefault(shape.kind, []).append(shape)

    def find(self, kind: str, batch: int, width: int, context: int) -> GraphShape:
        for shape in self._by_kind.get(kind, ()):
            if shape.batch >= batch and shape.width >= width and shape.context >= context:
                return shape
        raise ValueError(
            f"No {kind} graph was compiled for {batch} rows of {width} tokens in a context of {context}. "
            "Compile again with a NxDNeuronConfig that covers it."
        )

    def next_chunk(self, kind: str, start: int, stop: int) -> tuple[GraphShape, int]:
        """The graph for the next piece of the positions [start, stop), and how many of them it takes."""
        widths = sorted({shape.width for shape in self._by_kind[kind]})
        count = stop - start
        below = [width for width in widths if width <= count]
        above = [width for width in widths if width > count]
        # Fill a narrower graph first, unless the next wider one is more than three quarters full.
        if below and not (above and 4 * count > 3 * above[0]):
            count = below[-1]
        return self.find(kind, 1, count, start + count), count
