#!/usr/bin/env bash
# ppo_tile.py without each of its ingredients in turn, and without all of them. See --help.
source "$(dirname "$0")/internal/common.sh"

agents="tile"
list_experiments() {
  local ablations=("--optimism-shift 0" "--plan-shift 0 --plan-coef 0 --mask-shift 0" "--station-bonus 0"
    "--no-frontier" "--long-coef 0" "--effect-coef 0" "--keep-coef 0 --need-coef 0" "--barrier-coef 0"
    "--replay-size 0" "--event-bonus 0" "--no-memory" "--no-egocentric")
  echo "tile"
  for flags in "${ablations[@]}"; do echo "tile $flags --eval-every 0 --final-episodes 0"; done
  echo "tile --no-landmarks --final-episodes 0" # these three affect eval_score
  echo "tile --flat-colour-prob 0 --final-episodes 0"
  echo "tile --recolour-coef 0 --final-episodes 0"
  echo "tile ${ablations[*]} --no-rules --no-landmarks --recolour-coef 0 --final-episodes 0"
}
launch_table "$@"
