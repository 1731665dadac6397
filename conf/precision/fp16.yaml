# @package _global_
# Weights, activations and gradients in fp16.
defaults:
  - override /scaler: fairseq

precision:
  weights: float16
  autocast: null
