#!/usr/bin/env bash
# One setting for the agents you name, including your own scripts: --agents cnn "my_ppo.py --gamma 0.9". See --help.
source "$(dirname "$0")/internal/common.sh"

agents="cnn"
list_experiments() {
  echo "any"
}
launch_table "$@"
