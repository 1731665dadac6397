# fp32 weights and gradients; matrix products in bf16.
weights: float32
autocast: bfloat16
