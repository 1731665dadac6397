defaults:
  - config
  - setting: stock_fp32
  - _self_

task: {layers: 2, dim: 96}
dataset: {validate_interval_updates: 0, max_valid_samples: 1024}
checkpoint: {no_save: true, save_interval_updates: 0}
optimizer: {weight_decay: 0.01}
# Without master weights, stock AdamW steps on the model's own.
optimization: {lr: 3e-3, max_update: 1000, clip_norm: 1, master_weights: false}
