# @package _global_
defaults:
  - override /optimizer: adamw
  - override /precision: bf16

optimizer: {moments: int4, weights: native, gradients: release}
