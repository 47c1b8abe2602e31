"""The entity catalog: entity IDs, names, aliases and phrase statistics, stored as append-only segments."""
