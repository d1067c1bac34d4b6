"""The folder that transformers looks for."""
