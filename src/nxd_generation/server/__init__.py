"""An OpenAI-compatible server on the engine that generate() uses."""
