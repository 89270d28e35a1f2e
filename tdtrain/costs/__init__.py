"""What a training step costs in memory, arithmetic and time."""
