#!/usr/bin/env bash
# CrafterOODnum: train with one abundance of objects and evaluate with another, all in variant 1. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="cnn spcnn lstm lstm-spcnn sa ca tile"
list_experiments() {
  for pair in {easy2,easy4,mix4}/default default/{easy2,easy4,mix4} easy2/hard2 easy4/hard4; do
    echo "any --ood-eval 1 --abundance-train ${pair%/*} --abundance-eval ${pair#*/}"
  done
}
launch_table "$@"
