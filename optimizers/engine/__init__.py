"""From gradients to a step: which slots take part, where their tensors are, and running it to its end."""
