# Weights, activations and gradients in bf16.
weights: bfloat16
autocast: null
