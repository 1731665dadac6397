# Everything in fp32.
weights: float32
autocast: null
