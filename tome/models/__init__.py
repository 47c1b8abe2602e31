"""The TOME family: one module per model, each with its config and a `compute_losses` method."""
