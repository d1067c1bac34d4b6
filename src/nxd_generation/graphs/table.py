"""Which graphs a model gets, and which of them serves a call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..config import NxDNeuronConfig
from .base import Graph
from .blueprint import Blueprint
from .buckets import Buckets, few_buckets
from .copy import CopyGraph
from .decode import DecodeGraph, VerifyGraph
from .embed import EmbedGraph
from .encode import DraftEncodeGraph, EncodeGraph
from .fused import FusedGraph
from .images import ImagePrefillGraph, VisionGraph
from .packed import FirstPackedGraph, PackedGraph
from .prefill import DraftPrefillGraph, EmbedsPrefillGraph, FirstPrefillGraph, PrefillGraph, ScoreGraph

G = TypeVar("G", bound=Graph)

# A model's first graph has to update all state, as Neuron requires. It also chooses the weights' layout.
GRAPH_TYPES: tuple[type[Graph], ...] = (
    FusedGraph,
    DecodeGraph,
    VerifyGraph,
    PackedGraph,
    FirstPackedGraph,
    FirstPrefillGraph,
    PrefillGraph,
    EncodeGraph,
    VisionGraph,
    ImagePrefillGraph,
    CopyGraph,
    EmbedsPrefillGraph,
    ScoreGraph,
    EmbedGraph,
    DraftPrefillGraph,
    DraftEncodeGraph,
)


def plan_graphs(blueprint: Blueprint, defaults: Callable[[NxDNeuronConfig], Buckets] = few_buckets) -> list[Graph]:
    """Every graph of a model. `defaults` gives the buckets that its config leaves open."""
    buckets = defaults(blueprint.config).resolve(blueprint)
    return [graph for graph_type in GRAPH_TYPES for graph in graph_type.plan(blueprint, buckets)]


class GraphTable:
    """Finds the smallest graph for a call."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._by_type: dict[type[Graph], list[Any]] = {}
        for graph in sorted(graphs, key=lambda graph: (graph.batch, graph.width, graph.context)):
            self._by_type.setdefault(type(graph), []).append(graph)

    def find(self, graph_type: type[G], batch: int = 1, width: int = 1, context: int = 1) -> G:
        for graph in self._by_type.get(graph_type, ()):
            if graph.batch >= batch and graph.width >= width and graph.context >= context:
                return graph
        raise ValueError(
            f"No {graph_type.kind} graph was compiled for {batch} rows of {width} tokens in a context of {context}. "
            "Compile again with a NxDNeuronConfig that covers it."
        )

    def widths(self, graph_type: type[Graph]) -> tuple[int, ...]:
        """In ascending order."""
        return tuple(sorted({graph.width for graph in self._by_type.get(graph_type, ())}))

    def next_chunk(self, graph_type: type[G], start: int, stop: int) -> tuple[G, int]:
        """The graph for the next piece of the positions [start, stop), and how many of them it takes."""
        graphs = self._by_type.get(graph_type, ())
        widths = sorted({graph.width for graph in graphs if graph.context >= min(start + graph.width, stop)})
        count = stop - start
        narrower = [width for width in widths if width <= count]
        wider = [width for width in widths if width > count]
        # Fill a narrower graph first, unless the next wider one is more than three quarters full.
        if narrower and not (wider and 4 * count > 3 * wider[0]):
            count = narrower[-1]
        graph = self.find(graph_type, 1, count, start + count)
        if start == 0 and graph_type is PrefillGraph:
            graph = next(
                (first for first in self._by_type.get(FirstPrefillGraph, ()) if first.width == graph.width), graph
            )
        return graph, count
