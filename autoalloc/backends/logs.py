"""Reads the logs of an allocation whose nodes may each write one of their own."""

from autoalloc.backends.base import Order
from autoalloc.backends.host import LOG_TAIL_BYTES, Host
from autoalloc.backends.script import LOG

_MOST_LOGS = 16

_TAILS = f"""\
cd "$1" 2>/dev/null || exit 0
logs=()
for log in {LOG}.* {LOG}; do [[ -s $log ]] && logs+=("$log"); done
((${{#logs[@]}} <= {_MOST_LOGS})) || logs=("${{logs[@]: -{_MOST_LOGS}}}")
for log in "${{logs[@]}}"; do tail -c $(({LOG_TAIL_BYTES} / ${{#logs[@]}})) "$log"; done
"""


async def read_node_logs(host: Host, order: Order) -> str:
    """The end of each node's log, followed by that of the batch job's own."""
    return (await host.run(["bash", "-c", _TAILS, "pq", host.place(order).folder])).stdout
