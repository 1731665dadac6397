# @package _global_
# fp32 weights and gradients; matrix products in fp16.
defaults:
  - override /scaler: dynamic

precision:
  weights: float32
  autocast: float16
