# @package _global_
defaults:
  - override /optimizer: adamw
  - override /precision: bf16

optimizer: {weights: split16}
