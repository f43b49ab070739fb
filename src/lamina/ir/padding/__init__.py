"""Not computing the tokens of a padded batch that no result depends on.

    dense                       packed                   `layouts.py` finds the tokens in each
    a a a . .                                            tensor, and `demand.py` those that are
    b b . . .   ---- pack ---->  a a a b b c c c c c     read. `packing.py` then runs every node
    c c c c c   <-- unpack ----                          that keeps tokens apart on those alone.

Attention reads dense operands, and skips the tiles that hold no token by itself.
"""

from lamina.ir.padding.packing import skip_padding

__all__ = ["skip_padding"]
