"""From logits to tokens. All but `host` are branch-free tensor functions that also run inside a graph."""
