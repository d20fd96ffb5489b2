#!/usr/bin/env bash
# Table 5: the ablations of the cross-attention agent. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="ca"
list_experiments() {
  echo "ca"
  echo "ca --residual-mlp"
  echo "ca --layer-norm"
  echo "ca --residual-mlp --layer-norm"
  echo "ca --slot-competition"
  for slots in 1 2 4 8 16; do echo "ca --num-slots $slots"; done
  for heads in 1 2 4 8 16; do echo "ca --num-heads $heads"; done
  for pair in 1/1 8/8 12/8 12/12 16/8 16/16; do echo "ca --patch-size ${pair%/*} --patch-stride ${pair#*/}"; done
}
launch_table "$@"
