"""Products that skip the zeros which a ReLU leaves in their left operand.

Zero times a weight that is not finite is NaN, so each row of weights has a *NaN flag*: 0, or
NaN if that row must never be skipped.
"""
