#!/usr/bin/env bash
# Everything that needs a GPU, in resumable stages of under nine minutes each on an H100, most valuable first.
#
#   benchmark/gpu.sh              # every stage that has not finished
#   benchmark/gpu.sh ca sa        # only these stages
#   benchmark/gpu.sh --rehearse   # every stage on a CPU with small flags; changes no tracked file
#
# RUNS is the parent directory of the runs and of gpu/STAGE.log (default: runs). SEEDS lists the seeds (default: 1).
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
runs=${RUNS:-runs}
read -ra seeds <<<"${SEEDS:-1}"
all_stages=(tests ca sa spcnn lstm-spcnn speed-cnn speed-trunk speed-graphs ca-ood sa-ood ca-authors sa-authors
  attention record)
authors_flags="--learning-rate 1e-4 --minibatch-size 128 --num-steps 256"
test_flags=(-m cuda)
train_flags=()
cnn_speed_flags="--device cuda"
trunk_speed_flags="--device cuda"
round_count=3
results_file=benchmark/results.csv
report_flags=(--update docs/results.md)

if [[ ${1-} == --rehearse ]]; then
  shift
  runs=$runs/rehearsal
  test_flags=(-k "bfloat16 and cnn")
  cnn_speed_flags="--device cpu --image-size 36 --num-envs 4 --num-steps 64 --update-epochs 1"
  trunk_speed_flags="$cnn_speed_flags --conv-layers 1 --conv-channels 2"
  read -ra train_flags <<<"$trunk_speed_flags --total-timesteps 512 --eval-every 0 --final-episodes 1"
  round_count=1
  results_file=$runs/results.csv
  report_flags=()
  mkdir -p "$runs" && cp benchmark/results.csv "$results_file"
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: torch finds no CUDA GPU; --rehearse runs on a CPU" >&2
  exit 1
fi
stages=("${@:-${all_stages[@]}}")
for stage in "${stages[@]}"; do
  if [[ " ${all_stages[*]} " != *" $stage "* ]]; then
    echo "error: unknown stage $stage; the stages are ${all_stages[*]}" >&2
    exit 1
  fi
done

train_agent() { # an --agents entry; finished runs are skipped and the others resume
  benchmark/compare.sh --agents "$1" --seeds "${seeds[@]}" --runs "$runs" -- "${train_flags[@]}"
}

time_agents() { # flags for the scripts, then options for speed.py
  "$python" benchmark/speed.py --rounds "$round_count" --flags="$1" "${@:2}"
}

run_once() { # a marker file, then a command that is skipped if it has succeeded before
  [[ -e $1 ]] || { "${@:2}" && touch "$1"; }
}

time_with_graphs() {
  time_agents "$cnn_speed_flags --cuda-graphs" --no-peers --only cnn lstm tile &&
    time_agents "$trunk_speed_flags --cuda-graphs" --no-peers --only spcnn lstm-spcnn sa ca
}

draw_attention() {
  local summary
  for summary in "$runs"/ppo_{ca,sa}*/"seed${seeds[0]}"/summary.json; do
    "$python" benchmark/attention.py "$(dirname "$summary")" || return
  done
}

run_stage() {
  local marker=$runs/gpu/$1.done
  case $1 in
    tests) run_once "$marker" "$python" -m pytest tests/test_devices.py "${test_flags[@]}" ;;
    ca | sa | spcnn | lstm-spcnn) train_agent "$1" ;;
    speed-cnn) run_once "$marker" time_agents "$cnn_speed_flags" --only cnn lstm tile ;;
    speed-trunk) run_once "$marker" time_agents "$trunk_speed_flags" --only spcnn lstm-spcnn sa ca ;;
    speed-graphs) run_once "$marker" time_with_graphs ;;
    ca-ood | sa-ood) train_agent "${1%-ood} --ood-train 0.88" ;;
    ca-authors) train_agent "ca $authors_flags --num-heads 4" ;;
    sa-authors) train_agent "sa $authors_flags --patch-size 12 --num-layers 2" ;;
    attention) draw_attention ;;
    record)
      "$python" benchmark/record.py "$runs" --to "$results_file" &&
        "$python" benchmark/report.py "$results_file" --out "$runs/gpu/report" "${report_flags[@]}"
      ;;
  esac
}

trap 'exit 130' INT TERM
mkdir -p "$runs/gpu"
failed_stages=()
for stage in "${stages[@]}"; do
  echo "== $stage"
  run_stage "$stage" 2>&1 | tee -a "$runs/gpu/$stage.log" || failed_stages+=("$stage")
done
if ((${#failed_stages[@]})); then
  echo "error: failed stages: ${failed_stages[*]}; their logs are in $runs/gpu" >&2
  exit 1
fi
