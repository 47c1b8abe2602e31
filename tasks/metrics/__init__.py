"""Task metrics and their confidence intervals."""
