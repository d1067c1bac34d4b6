"""The towers of Idefics 3 and Gemma 3. Both are SigLIP over one tile, and differ in how patches become tokens."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .tower import LayerLayout, Patches, Tower

_LAYOUT = LayerLayout(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
)


class _Siglip(Tower):
    layout = _LAYOUT

    def _encode(self, siglip: Any, patches: Patches) -> Tensor:
        """(1, patches, size)"""
        entries = patches.places[..., 0] * len(self.format.tile) + patches.places[..., 1]
        hidden = self._embed_patches(patches, siglip.embeddings.patch_embedding)
        hidden = hidden + F.embedding(entries, siglip.embeddings.position_embedding.weight)
        attend = self._attend_to_all(patches)
        for layer in self.layers:
            hidden = self._run_layer(layer, hidden, attend)
        return siglip.post_layernorm(hidden)


class IdeficsTower(_Siglip):
    """A token's patches are laid side by side."""

    layers_path = "vision_model.encoder.layers"

    def _keep_own_parts(self) -> None:
        del self.model.text_model

    def forward(self, patches: Patches) -> Tensor:
        return self.model.connector(self._encode(self.model.vision_model, patches))


class GemmaTower(_Siglip):
    """A token's patches are averaged."""

    layers_path = "vision_tower.encoder.layers"

    def _keep_own_parts(self) -> None:
        del self.model.language_model
        siglip = self.model.vision_tower
        siglip = self.model.vision_tower = getattr(siglip, "vision_model", siglip)  # as weight_names.py spells it
        del siglip.embeddings.position_ids  # a buffer, which would pass for state
        if siglip.use_head:  # it pools for contrastive training
            self.idle_weights = [name for name, _ in siglip.head.named_parameters("vision_tower.head")]
            del siglip.head

    def forward(self, patches: Patches) -> Tensor:
        merge = self.format.merge
        side = len(self.format.tile) // merge
        hidden = self._encode(self.model.vision_tower, patches)
        pooled = hidden.reshape(side, merge, side, merge, self.size).float().mean((1, 3)).to(self.dtype)
        projector = self.model.multi_modal_projector
        return projector.mm_soft_emb_norm(pooled.reshape(1, -1, self.size)) @ projector.mm_input_projection_weight
