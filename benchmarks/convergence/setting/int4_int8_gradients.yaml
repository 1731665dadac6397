# @package _global_
defaults:
  - override /optimizer: adamw
  - override /precision: bf16

optimizer: {moments: int4, weights: split8, gradients: int8}
