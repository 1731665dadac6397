# @package _global_
defaults:
  - override /optimizer: adamw
  - override /precision: bf16

optimizer: {moments: int4, second_moment: factored, weights: split4, gradients: release}
