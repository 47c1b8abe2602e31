"""Jobs that build a memory, and that add, synchronize and select its documents."""
