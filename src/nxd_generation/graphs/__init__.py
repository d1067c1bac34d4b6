"""The static graphs: their shapes, their inputs, and the one module that they are all traced from."""
