"""Facts about tensors: layout, sharding, fingerprints and allocation."""
