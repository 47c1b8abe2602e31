"""Training jobs: one stage, a recipe of stages, a dry run, or a stage that t5x drives."""
