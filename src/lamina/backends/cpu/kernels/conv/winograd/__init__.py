"""Winograd's minimal filtering: convolution with fewer multiplications.

An image is cut into overlapping tiles. With `V = Bᵀ d B` for a tile `d` and `U = G g Gᵀ` for the
weights `g`, the tile's outputs are `Aᵀ (Σ V ⊙ U) A`. Each position in a transformed tile is a
*plane*, and the sum over channels is one matrix product per plane.
"""
