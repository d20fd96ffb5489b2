#!/usr/bin/env bash
# Table 2: train with increasing probabilities of variant 1, and evaluate on variants 2-4. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="cnn spcnn lstm lstm-spcnn sa ca tile"
list_experiments() {
  for probability in 0.25 0.52 0.76 0.88 0.94 0.97 1; do echo "any --ood-train $probability"; done
}
launch_table "$@"
