#!/usr/bin/env bash
# The convergence study. Usage: run.sh TEXT_FILE OUTPUT_DIR [HYDRA_OVERRIDE ...]
# SETTINGS, SEEDS and PHASES choose a part of it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
text=$(realpath "${1:?the text to train on}") output=$(realpath -m "${2:?a folder for the results}")
shift 2
overrides=("$@")
all=stock_fp32,stock_bf16,split16,fp16_stats,kahan,int8,int8_release,int4_int8_gradients,int4_release,int4_factored
settings=${SETTINGS:-$all}

sweep() {
  halfstep-train --config-dir "$here" --config-name study -m common.user_dir="$here/stock_adamw.py" \
    task.data="$text" common.seed="${SEEDS:-1,2,3}" hydra.sweep.dir="$output/$1" "${@:2}" "${overrides[@]}"
}

from_scratch() { sweep from_scratch setting="$settings"; }

# Every setting continues from the same half-trained fp32 weights, with steps too small for bf16 to hold.
# It runs for longer than the second moment's memory of 1,000 updates.
low_lr() {
  sweep start lr_scheduler=constant lr_scheduler.warmup_updates=20 optimization.max_update=300 \
    checkpoint.no_save=false 'hydra.sweep.subdir=${common.seed}'
  sweep low_lr setting="$settings" lr_scheduler=constant optimization.lr=2e-5 optimization.max_update=1500 \
    "checkpoint.finetune_from_model='$output/start/\${common.seed}'"
}

for phase in ${PHASES:-from_scratch low_lr}; do
  $phase
  halfstep-report "$output/$phase" --tolerance 0.5% --baseline "$output/$phase/0"
done
