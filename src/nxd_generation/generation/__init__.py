"""The public classes: options and prompts in, outputs out, and saved models."""
