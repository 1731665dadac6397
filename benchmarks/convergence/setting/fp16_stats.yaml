# @package _global_
defaults:
  - override /optimizer: adamw
  - override /precision: bf16

optimizer: {moments: fp16, weights: split16}
