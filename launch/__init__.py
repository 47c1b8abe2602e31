"""Launchers that run a command as several processes, locally or on a cluster."""
