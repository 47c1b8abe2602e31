"""The trainer, which is independent of the model and the task."""
