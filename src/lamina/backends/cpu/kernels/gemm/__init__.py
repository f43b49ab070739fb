"""Matrix products, and the register tile that convolutions share with them."""
