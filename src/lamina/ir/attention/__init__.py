"""Recognising attention among matrix products, masks and a softmax."""
