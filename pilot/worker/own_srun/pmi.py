"""A server for version 1 of PMI's wire protocol, by which the ranks of MPICH find each other."""

from collections.abc import Sequence

Answers = list[tuple[int, str]]  # each is for one rank


class Aborted(Exception):
    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class Pmi:
    def __init__(self, nodes: Sequence[int]) -> None:
        """`nodes` has each rank's."""
        self._size = len(nodes)
        self._values = {"PMI_process_mapping": _mapping(nodes)}
        self._waiting: list[int] = []  # at the barrier
        self._joined: set[int] = set()  # those that have begun, and have not finalized
        self._gone: set[int] = set()

    def asked(self, rank: int, line: str) -> Answers:
        """Raises `Aborted` if the step cannot go on."""
        rest, _, value = line.partition(" value=")
        given = dict(word.partition("=")[::2] for word in rest.split())
        match given.get("cmd"):
            case "init" if given.get("pmi_version") == "1":
                self._joined.add(rank)
                answer = "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                answer = "maxes kvsname_max=256 keylen_max=64 vallen_max=1024"
            case "get_appnum":
                answer = "appnum appnum=0"
            case "get_universe_size":
                answer = f"universe_size size={self._size}"
            case "get_my_kvsname":
                answer = "my_kvsname kvsname=pq"
            case "put":
                self._values[given.get("key", "")] = value
                answer = "put_result rc=0 msg=success"
            case "get" if known := self._values.get(given.get("key", "")):
                answer = f"get_result rc=0 msg=success value={known}"
            case "get":
                answer = "get_result rc=-1 msg=key_not_found value=unknown"
            case "barrier_in":
                self._waiting.append(rank)
                return self._barrier()
            case "finalize":
                self._joined.discard(rank)
                answer = "finalize_ack"
            case "abort":
                code = given.get("exitcode", "")
                raise Aborted(
                    f"task {rank} called MPI_Abort", int(code) % 256 if code.isdecimal() else 1
                )
            case _:
                raise Aborted(f"pq's srun has PMI-1 without spawning, and cannot do '{rest[:80]}'")
        return [(rank, f"cmd={answer}")]

    def exited(self, rank: int) -> None:
        """Raises `Aborted` if others would wait for that rank for ever."""
        self._gone.add(rank)
        if rank in self._joined and len(self._gone) < self._size:
            raise Aborted(f"task {rank} ended without MPI_Finalize")
        self._barrier()

    def _barrier(self) -> Answers:
        if self._waiting and self._gone:
            raise Aborted(f"task {min(self._gone)} has ended, and the others wait for it in MPI")
        if len(self._waiting) < self._size:
            return []
        waiting, self._waiting = self._waiting, []
        return [(rank, "cmd=barrier_out") for rank in waiting]


def _mapping(nodes: Sequence[int]) -> str:
    """Which ranks share a node: blocks of a first node, a number of nodes, and ranks on each."""
    runs: list[list[int]] = []
    for node in nodes:
        if runs and runs[-1][0] == node:
            runs[-1][2] += 1
        else:
            runs.append([node, 1, 1])
    blocks: list[list[int]] = []
    for node, _, ranks in runs:
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (node, ranks):
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, ranks])
    text = f"(vector,{','.join(f'({a},{b},{c})' for a, b, c in blocks)})"
    return text if len(text) < 1024 else ""  # without it, MPICH compares host names
