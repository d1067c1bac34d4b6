"""A transformers model made static: its own code, with our attention, cache and sharded layers."""
