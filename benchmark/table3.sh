#!/usr/bin/env bash
# Table 3: the sweep over PPO's settings, one value at a time. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="cnn"
list_experiments() {
  for value in 0.001 0.0005 0.0003 0.0001 0.00005; do echo "any --learning-rate $value"; done
  for value in 16 32 64 128; do echo "any --minibatch-size $value"; done
  for value in 64 128 256; do echo "any --num-steps $value"; done # rollouts of 1024, 2048 and 4096 steps
  for value in 3 4 5 7 10; do echo "any --update-epochs $value"; done
  for value in 0.95 0.97 0.99 0.999; do echo "any --gamma $value"; done
  for value in 0.6 0.65 0.7 0.8 0.9 0.95; do echo "any --gae-lambda $value"; done
  for value in 0.1 0.2 0.3; do echo "any --clip-coef $value"; done
  for value in 0.1 0.3 0.5 1; do echo "any --max-grad-norm $value"; done
}
launch_table "$@"
