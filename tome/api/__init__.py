"""Implements `tome.*` and the model-independent commands. Each function looks up a `ModelSpec` and runs a job."""
