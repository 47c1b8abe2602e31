"""Static files of the explorer page."""
