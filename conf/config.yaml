# The plain keys and their defaults are the dataclasses in training/settings/config.py.
defaults:
  - halfstep_run
  - task: byte_lm
  - optimizer: adam
  - lr_scheduler: cosine
  - comm: flat
  - scaler: none
  - precision: fp32 # after scaler, because the fp16 options change its default
  - override hydra/job_logging: none # the trainer logs by itself, from one rank
  - _self_

hydra:
  output_subdir: null # the trainer writes .hydra/ itself, once it knows that no earlier result would be mislabelled
  job:
    name: train
  # halfstep-train sets HALFSTEP_START_TIME: the same on all ranks, and different for runs that start together.
  run:
    dir: outputs/${oc.env:HALFSTEP_START_TIME,${now:%Y-%m-%d}/${now:%H-%M-%S}}
  sweep:
    dir: multirun/${oc.env:HALFSTEP_START_TIME,${now:%Y-%m-%d}/${now:%H-%M-%S}}
  help:
    app_name: halfstep-train
    header: |
      Train a model in 16 bits. Add -m to sweep: -m precision=fp32,bf16,fp16
