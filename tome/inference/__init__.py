"""Running trained models: the `Predictor` interface, and question answering and evaluation for the TOME family."""
