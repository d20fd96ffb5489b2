#!/usr/bin/env bash
# Table 1: every agent and untuned PPO on Crafter, and two agents without the inventory. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="cnn spcnn lstm lstm-spcnn sa ca tile"
list_experiments() {
  echo "any"
  echo "cnn --num-envs 1 --num-steps 2048 --update-epochs 10 --gamma 0.99 --gae-lambda 0.95" # untuned PPO
  echo "cnn --no-inventory"
  echo "lstm --no-inventory"
}
launch_table "$@"
