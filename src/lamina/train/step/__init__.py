"""The graph of one training step, from the loss to the assignments."""
