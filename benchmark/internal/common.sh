# Sourced by each table script, which sets `agents` (the default agents) and defines `list_experiments`.
# That function prints a line per experiment: an agent, or "any" for every selected agent, and then its flags.
set -euo pipefail

launch_table() {
  local definition
  definition=$(echo "$agents" && list_experiments)
  if [[ ${1-} == --list ]]; then
    echo "$definition"
  else
    exec "${PYTHON:-python}" "$(dirname "${BASH_SOURCE[0]}")/../launch.py" "$@" <<<"$definition"
  fi
}
