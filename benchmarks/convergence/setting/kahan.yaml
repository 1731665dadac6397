# @package _global_
defaults:
  - override /optimizer: anyprecision_adamw
  - override /precision: bf16

optimizer: {use_kahan_summation: true}
