"""The HTTP server and JSON API of a loaded model."""
