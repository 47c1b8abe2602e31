"""Training, memory, linking and export jobs as Python functions, which the commands wrap."""
