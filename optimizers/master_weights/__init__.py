"""fp32 master weights for optimizers that lack them."""
