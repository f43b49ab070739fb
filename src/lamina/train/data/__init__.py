"""The forms of training data, cut into batches."""
