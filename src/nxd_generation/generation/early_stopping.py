"""From DeepConf's options in generate() to the threshold at which a row stops."""

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

from ..engine.confidence import DEFAULT_THRESHOLD, SCORES, VARIANTS, cutoff
from ..messages import check_choice
from .options import Options

_SETTINGS = ("window_size", "threshold", "deepconf_variant", "deepconf_eta", "deepconf_warmup_confidences")


def stopping_threshold(options: Options, budget: int) -> float | None:
    """The explicit threshold, else the warm-up's, else the default. None if rows do not stop early."""
    eta = share_to_keep(options.deepconf_variant, options.deepconf_eta, "deepconf_")
    warm_up = options.deepconf_warmup_confidences
    if not options.enable_conf:
        for name in _SETTINGS + ("confidence_measure",) * (not options.output_confidences):
            if getattr(options, name) != getattr(Options, name):
                raise ValueError(f"`{name}` needs `enable_conf=True`.")
        return None
    if eta is not None and warm_up is None:
        raise ValueError(
            "`deepconf_variant` and `deepconf_eta` need `deepconf_warmup_confidences`. Pass the `confidences` of a "
            "call with `output_confidences=True`, or let `deep_think` run the warm-up."
        )
    warn_about_window(options.window_size, budget)
    derived = DEFAULT_THRESHOLD
    if warm_up is not None:
        derived = cutoff(_warm_up_scores(warm_up, options.window_size), eta or VARIANTS["high"])
    return derived if options.threshold is None else options.threshold


def share_to_keep(variant: str | None, eta: Any, prefix: str = "") -> float | None:
    """Eta: as given, else the variant's."""
    if variant is not None:
        check_choice(f"{prefix}variant", variant, VARIANTS)
    if eta is not None and not (isinstance(eta, numbers.Real) and 0 < float(eta) < 1):
        raise ValueError(f"`{prefix}eta`, the share of traces to keep, must lie between 0 and 1; got {eta!r}.")
    return float(eta or 0) or (VARIANTS[variant] if variant else None)


def warn_about_window(window: int, budget: int) -> None:
    if window > budget:
        warnings.warn(
            f"`window_size` is {window}, but a row has room for {budget} new tokens, so none can stop early. "
            "Lower `window_size`.",
            stacklevel=5,
        )


def _warm_up_scores(traces: Any, window: int) -> list[float]:
    """Each trace is its score, or its token confidences with NaN after the end."""
    try:
        rows = [[float(x) for x in (trace if _is_row(trace) else [trace])] for trace in traces]
    except (TypeError, ValueError):
        rows = []
    rows = [[x for x in row if not math.isnan(x)] for row in rows]
    if not rows or not all(row and all(map(math.isfinite, row)) for row in rows):
        raise ValueError(
            "`deepconf_warmup_confidences` must hold, for each of one or more traces, its lowest group confidence or "
            f"its token confidences; got {traces!r:.80}."
        )
    return [SCORES["lowest_group"](row, window) for row in rows]


def _is_row(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
