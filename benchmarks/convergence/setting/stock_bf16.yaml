# @package _global_
defaults:
  - override /optimizer: stock_adamw
  - override /precision: bf16
