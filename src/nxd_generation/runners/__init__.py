"""From rows of tokens to calls of a model: our graphs, or the `forward` of a subclass of the mixin."""
