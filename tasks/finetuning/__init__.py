"""Fine-tuning tasks: their definitions, input encoding and neighbor expansion."""
