"""From a head's reduced vocabulary to its target's."""

import torch
from torch import Tensor, nn

from ..layers import placeholder
from ..sharding import Part, Source

COLUMNS = "draft_columns"  # for each of the target's tokens, 1 + its id in the head, or 0 if the head lacks it
_ABSENT = -1e4  # so far below a logit that it leaves no probability


def draft_columns(d2t: Tensor, vocab_size: int) -> Tensor:
    """`COLUMNS`, from the published d2t (draft vocabulary,), which is what each id must gain to be the target's."""
    ids = torch.arange(len(d2t))
    return torch.zeros(vocab_size, dtype=torch.int32).index_put((ids + d2t,), ids.int() + 1)


class VocabularyMap(nn.Module):
    """Lays a head's logits out as this rank's `rows` of the target's, so that the sampler treats both alike."""

    def __init__(self, vocab_size: int, rows: Part) -> None:
        super().__init__()
        self.columns = placeholder(rows.size, dtype=torch.int32)
        self.sources = {"columns": Source(COLUMNS, (vocab_size,), rows)}

    def forward(self, logits: Tensor) -> Tensor:
        """(batch, 1, whole draft vocabulary) to (batch, 1, the target's shard)."""
        absent = logits[..., :1] + _ABSENT  # from a logit, so that a NaN shows in every column
        return torch.cat([absent, logits], -1).flatten(0, 1).index_select(1, self.columns)[:, None]
