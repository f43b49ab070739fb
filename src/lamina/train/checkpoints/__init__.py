"""What weights files and checkpoints hold."""
