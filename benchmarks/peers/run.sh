#!/usr/bin/env bash
# Install the peers under .venv-peers, and compare perdure with them. Arguments go to compare.py.
# The figures are also written to build/peers.json, and drawn in build/peers.svg.
#
# To use what is already installed, set any of:
#   PEERS_PYTHON              a Python with perdure[postgres] and requirements.txt
#   TEMPORAL_BIN, RESTATE_BIN the `temporal` and `restate-server` programs
#   INITDB_BIN, POSTGRES_BIN  PostgreSQL's programs
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
venv=$root/.venv-peers
missing=()

has() { command -v "$1" >/dev/null; }

if [[ -z ${PEERS_PYTHON:-} ]]; then
    PEERS_PYTHON=$venv/bin/python
    # -I keeps the clone off sys.path, where mailbox/ would hide the standard library's module.
    [[ -x $PEERS_PYTHON ]] || "${PYTHON:-python3}" -I -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement "$here/requirements.txt" --editable "$root[postgres]"
fi

if [[ -z ${TEMPORAL_BIN:-} ]] && ! has temporal; then
    export TEMPORAL_BIN=$venv/temporal/bin/temporal
    if [[ ! -x $TEMPORAL_BIN ]] && conda=$(type -P micromamba mamba conda | head -1; true) && [[ $conda ]]; then
        "$conda" create --quiet --yes --prefix "$venv/temporal" --override-channels \
            --channel conda-forge temporalio-cli >&2
    fi
fi
has "${TEMPORAL_BIN:-temporal}" ||
    missing+=("Temporal: set TEMPORAL_BIN to its CLI, or install micromamba or conda to have it fetched")

if [[ -z ${RESTATE_BIN:-} ]] && ! has restate-server; then
    export RESTATE_BIN=$venv/restate/restate-server
    if [[ ! -x $RESTATE_BIN ]] && has npm; then
        npm install --silent --ignore-scripts --prefix "$venv/restate" @restatedev/restate-server@1.8.1
        ln -sf "$venv"/restate/node_modules/@restatedev/restate-server-*/bin/restate-server "$RESTATE_BIN"
    fi
fi
has "${RESTATE_BIN:-restate-server}" ||
    missing+=("Restate: set RESTATE_BIN to restate-server, or install npm to have it fetched")

if [[ " $* " != *" --sqlite "* ]] &&
    ! (cd "$here" && "$PEERS_PYTHON" -B -c 'import servers; servers.binary("initdb", "INITDB_BIN")' 2>/dev/null); then
    missing+=("PostgreSQL: install it, set INITDB_BIN and POSTGRES_BIN, or pass --sqlite")
fi

# Without the best peer, a ratio would flatter perdure.
if ((${#missing[@]})); then
    printf 'Missing %s.\n' "${missing[@]}" >&2
    exit 2
fi

export TMPDIR=${TMPDIR:-/var/tmp} # /tmp is often in memory, where an fsync costs nothing.
mkdir -p "$root/build"
figures=$root/build/peers.json
rm -f "$figures"
status=0
"$PEERS_PYTHON" -B "$here/compare.py" --json "$figures" "$@" || status=$?
if [[ -f $figures ]]; then
    "$PEERS_PYTHON" -B "$here/../chart.py" "$figures" >"$root/build/peers.svg"
fi
exit "$status"
