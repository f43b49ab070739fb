"""What lowering records a plan in: buffers, kernel calls and their arena."""
