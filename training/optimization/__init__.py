"""A run's optimizer, its groups and its scaler, and the summing of gradients."""
