"""Record runs on several ranks: collectives, DDP, FSDP and DTensor."""
