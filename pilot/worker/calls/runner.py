"""The program of a warm process: it reads calls from descriptor 3 and answers each.

It runs under the submitter's Python, which may be older than pq supports and may not have pq. So
it imports nothing of pq's, and keeps to the syntax of Python 3.6, to be able to say what is wrong.
`runner_values.py` describes the calls of jobs with a lease, and `pilot.client.pickling` the others.

Running workers of earlier releases start this file by its path, so its place and what it reads and
writes on the descriptor must not change, unless the worker's first line asks for it.
"""

import contextlib
import importlib
import json
import os
import pickle
import resource
import struct
import sys
import traceback
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pilot.worker.calls import runner_globals, runner_gpus, runner_ranks, runner_values

    _Answer = tuple[int, str, str, bytes]  # the status and the three parts

DESCRIPTOR = 3
# First comes a line of JSON: the submitter's version and `sys.path`, and the largest result.
# A worker that knows `POISONED` adds whether the calls have GPUs. For a job with a lease it then
# adds a dict of settings; see `PackedCalls`.
CALL = struct.Struct("<QQQI")  # job, task, attempt, and the length of the call that follows
# The status, CPU seconds, peak bytes, and the lengths of the three parts that follow.
ANSWER = struct.Struct("<BdQIII")  # the parts: a message, a traceback and a value
# `POISONED` is a failure after which the process can no longer use its GPUs.
# `UNREADY` is the initializer's failure. With `FILE_TROUBLE`, the message is an errno and a path.
RETURNED, FAILED, UNFIT, POISONED, UNREADY, FILE_TROUBLE = range(6)
# The files that it may load; see `runner_package.py`.
_OF_VALUES = ("generators", "pickles")
MODULES = (
    *_OF_VALUES,
    *("runner", "runner_definitions", "runner_dial", "runner_globals", "runner_gpus"),
    *("runner_imports", "runner_mpi", "runner_package", "runner_rank", "runner_ranks"),
    *("runner_results", "runner_values"),
)

_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
_MESSAGE_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 100_000
_TAIL_CHARACTERS = 2000  # of the traceback, for the server to keep
_HEADLINE_CHARACTERS, _HEADLINES = 200, 4
_BRIEF = 0.002  # CPU seconds, in which a call cannot have taken or freed much memory

_kept_function = lru_cache(maxsize=64)(pickle.loads)


def main() -> int:
    os.set_inheritable(DESCRIPTOR, False)
    calls = os.fdopen(DESCRIPTOR, "rb", closefd=False)
    version, path, limit, *more = json.loads(calls.readline())
    # The submitter's path comes first, then this Python's own without this file's folder.
    sys.path[:] = path + [entry for entry in sys.path[1:] if entry not in path]
    answerer = _answerer(version, limit, *more)
    spent = 0.0
    named = (-1, -1)
    while True:
        header = calls.read(CALL.size)
        if len(header) < CALL.size:
            return answerer.exit_code
        job, task, attempt, size = CALL.unpack(header)
        os.environ["PQ_TASK_ID"] = str(task)
        if named != (job, attempt):
            named = (job, attempt)
            os.environ.update(PQ_JOB_ID=str(job), PQ_ATTEMPT=str(attempt))
        call = calls.read(size)
        status, message, trace, value = answerer.answer(call)
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before, spent = spent, own[0] + own[1] + children[0] + children[1]
        parts = (message.encode(errors="replace"), trace.encode(errors="replace"), value)
        header = ANSWER.pack(status, spent - before, _peak.of_call(own), *map(len, parts))
        _send(b"".join((header, *parts)))
        del call, value, parts
        if spent - before > _BRIEF:
            _peak.forget()


def _answerer(
    version: str, limit: int, has_gpus: "bool | None" = None, settings: Any = None, *_: object
) -> "_Unfit | _Caller | runner_ranks.Coordinator":
    problem = problem_with(version)
    if problem:
        return _Unfit(problem)
    _read_modules()
    if settings and settings.get("each_rank"):
        coordinator: runner_ranks.Coordinator = _module("runner_ranks").Coordinator(
            version, has_gpus, settings
        )
        return coordinator
    _module("runner_definitions").install()
    form = PackedCalls(settings) if settings else _BareCalls(limit)
    return _Caller(form, None if has_gpus is None else GpuWatch(has_gpus))


class _Unfit:
    exit_code = 0

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def answer(self, call: bytes) -> "_Answer":
        return UNFIT, self._problem, "", b""


class _Caller:
    """Runs calls in this process."""

    exit_code = 0

    def __init__(self, form: "_BareCalls | PackedCalls", watch: "GpuWatch | None") -> None:
        self._form, self._watch = form, watch
        has_ranks = os.environ.get("PQ_NUM_RANKS", "1") != "1"
        self._lone_world = _module("runner_mpi").LoneWorld() if has_ranks else None
        _surroundings.remember()

    def answer(self, call: bytes) -> "_Answer":
        problem = _surroundings.restore()
        if problem:
            return UNFIT, problem, "", b""
        answer, texts = run(self._form, call)
        if self._watch:
            answer = self._watch.checked(answer, texts)
        warning = self._lone_world and self._lone_world.warning()
        if warning:
            os.write(2, f"pq: {warning}.\n".encode())
        return (RETURNED, warning, "", answer[3]) if warning and answer[0] == RETURNED else answer


class _Surroundings:
    """The folder and the umask in which each call begins."""

    def __init__(self) -> None:
        self._folder, self._umask = ".", 0o077

    def remember(self) -> None:
        with contextlib.suppress(OSError):  # it has been removed, which `restore` will tell
            self._folder = os.getcwd()
        self._umask = os.umask(self._umask)
        os.umask(self._umask)

    def restore(self) -> str:
        """Returns the problem, if any. It goes by name, as the folder may have been made anew."""
        os.umask(self._umask)
        try:
            os.chdir(self._folder)
        except OSError as error:
            return f"Cannot enter the folder {self._folder}: {error.strerror}."
        return ""


class _Peak:
    """The most memory that this process has held since `forget`."""

    def __init__(self) -> None:
        # `getrusage` never tells less than the worker's own peak at the time of the exec.
        self._inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._own, self._faults = 0, -1

    def of_call(self, usage: "resource.struct_rusage") -> int:
        if usage.ru_maxrss > self._inherited:
            return usage.ru_maxrss * 1024
        faults = usage.ru_minflt + usage.ru_majflt
        if faults != self._faults:  # without a page fault, it cannot have grown
            self._faults = faults
            with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as file:
                self._own = int(file.read().split(b"VmHWM:")[1].split()[0]) * 1024
        return self._own

    def forget(self) -> None:
        self._faults = -1
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", 0) as file:
            file.write(b"5")


_peak, _surroundings = _Peak(), _Surroundings()


def path_of(module: str) -> str:
    """A worker's copies lie side by side. An installation has some of them in `pilot.values`."""
    folder, name = os.path.dirname(__file__), f"{module}.py"
    if module in _OF_VALUES and not os.path.exists(os.path.join(folder, name)):
        folder = os.path.join(folder, "..", "..", "values")
    return os.path.join(folder, name)


def _read_modules() -> None:
    """At the start, since a cleaner may remove the files."""
    sources = {}
    for name in MODULES:
        with open(path_of(name), "rb") as file:
            sources[name] = file.read()
    names: dict[str, Any] = {"__name__": "pq_runner.runner_package"}
    exec(sources["runner_package"], names)
    names["install"](sources)


def _module(name: str) -> Any:
    return importlib.import_module(f"pq_runner.{name}")


def problem_with(version: str) -> str:
    own = f"{sys.version_info[0]}.{sys.version_info[1]}"
    where = f"{sys.executable} on {os.uname().nodename}"
    if own != version:
        return (
            f"Python version mismatch: the call was pickled by Python {version}, but {where} is "
            f"Python {own}. Submit from an environment that the nodes have at the same path."
        )
    try:
        import cloudpickle  # noqa: F401
    except ImportError:
        return f"{where} has no cloudpickle. Submit from an environment that the nodes have too."
    return ""


class GpuWatch:
    """Turns an answer into `POISONED` if the call has left a GPU's context unusable."""

    def __init__(self, has_gpus: bool) -> None:
        self._has_gpus = has_gpus
        gpus = _module("runner_gpus")
        self._tells_of_poison = gpus.tells_of_poison
        self._driver: runner_gpus.Driver = gpus.Driver()
        gpus.ShareSetter.install()

    def checked(self, answer: "_Answer", texts: "Sequence[str]") -> "_Answer":
        status, message, trace, value = answer
        if texts and self._tells_of_poison(texts):
            return POISONED, message, trace, value
        fault = self._has_gpus and self._driver.fault()
        if not fault:
            return answer
        if status == RETURNED:
            return POISONED, f"a GPU kernel failed with {fault}, so its result is void", "", b""
        return POISONED, message, f"{trace}pq: a GPU kernel also failed, with {fault}.\n", value


class _BareCalls:
    """The calls of a job without a lease: all in one pickle, as are their results."""

    is_ready = True
    troubles: "tuple[type[BaseException], ...]" = ()

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def load(self, call: bytes) -> "runner_values.Loaded":
        pickled, may_keep, arguments, keywords = pickle.loads(call)
        return _kept_function(pickled) if may_keep else pickle.loads(pickled), arguments, keywords

    def result(self, value: object) -> bytes:
        return _pickled(value)


class PackedCalls:
    """The calls of a job with a lease, whose large parts are files."""

    limit = sys.maxsize

    def __init__(
        self, settings: "dict[str, Any]", write: "runner_values.Write | None" = None
    ) -> None:
        module = _module("runner_values")
        self.troubles: tuple[type[BaseException], ...] = (module.FileTrouble,)
        self._values: runner_values.Values = module.Values(settings["spare_bytes"], _peak.forget)
        self._initializer = bytes.fromhex(settings["initializer"])
        self.is_ready = not self._initializer
        self._names: runner_globals.InitializedNames | None = None
        self._drafts, self._write = "", write or module.write_file

    def load(self, call: bytes) -> "runner_values.Loaded":
        staged = self._values.staged(call)
        self._drafts = staged.drafts
        if not self.is_ready:
            names = self._names = _module("runner_globals").InitializedNames()
            initializer, arguments, _ = self._values.load(
                self._initializer, staged.initializer_files
            )
            names.initialize(initializer, arguments)
            _surroundings.remember()
            self.is_ready = True
        try:
            return self._values.load(staged.body, staged.files, staged.parents)
        finally:  # a load that fails may have reset a class too
            if self._names:
                self._names.give()

    def result(self, value: object) -> bytes:
        if self._names:
            self._names.take_back()
        return self._values.result(value, self._drafts, self._write)


def run(form: "_BareCalls | PackedCalls", call: bytes) -> "tuple[_Answer, Sequence[str]]":
    """The answer, and the texts of the exception and of those that it holds."""
    pid = os.getpid()
    try:
        try:
            function, arguments, keywords = form.load(call)
            result = function(*arguments, **keywords)
            _end_if_forked(pid)
            value = form.result(result)
        except form.troubles:
            raise
        except BaseException as error:
            _end_if_forked(pid)
            texts = _texts(error)
            return _failure(error, texts, form), texts
    except form.troubles as trouble:
        return (FILE_TROUBLE, str(trouble), "", b""), ()
    if len(value) > form.limit:
        message = (
            f"its result is too large: {len(value) / 2**20:.1f}M when pickled, and the limit is "
            f"{form.limit >> 20}M. Write it to a file, and return the path."
        )
        return (FAILED, message, "", b""), ()
    return (RETURNED, "", "", value), ()


def _end_if_forked(pid: int) -> None:
    """The function may have forked, and its child have returned too."""
    if os.getpid() != pid:
        os._exit(0)


def _texts(error: BaseException) -> "list[str]":
    """Of an exception, its causes, those that it was raised during, and the members of groups."""
    errors, seen, texts = [error], {id(error)}, []
    for each in errors:
        texts.append(_text(each))
        members = getattr(each, "exceptions", None) if hasattr(type(each), "subgroup") else None
        for other in (each.__cause__, each.__context__, *(members or ())):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)
    return texts


def _text(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:_TRACEBACK_CHARACTERS]
    except Exception:
        return type(error).__name__


def _failure(
    error: BaseException, texts: "Sequence[str]", form: "_BareCalls | PackedCalls"
) -> "_Answer":
    frames = error.__traceback__ and error.__traceback__.tb_next  # without `run`
    trace = "".join(traceback.format_exception(type(error), error, frames))
    trace = trace[-_TRACEBACK_CHARACTERS:]
    message = "".join(traceback.format_exception_only(type(error), error)).strip()
    pickled = _pickled_exception(error)
    value = form.result((pickled if pickled and len(pickled) < form.limit // 2 else None, trace))
    status = FAILED if form.is_ready else UNREADY
    return status, message[:_MESSAGE_CHARACTERS], _tail(trace, texts[1:]), value


def _tail(trace: str, causes: "Sequence[str]") -> str:
    """The traceback's end, after the first lines of the deepest causes, which it may cut off."""
    if len(trace) <= _TAIL_CHARACTERS:
        return trace
    lines = dict.fromkeys(text.partition("\n")[0][:_HEADLINE_CHARACTERS] for text in causes[::-1])
    head = "".join(line + "\n" for line in list(lines)[:_HEADLINES])
    head += "[...]\n" if head else ""
    return head + trace[len(head) - _TAIL_CHARACTERS :]


def _pickled_exception(error: BaseException) -> "bytes | None":
    for form in (error, _WithoutInit(error)):
        try:
            pickled = _pickled(form)
            pickle.loads(pickled)
        except BaseException:
            continue
        return pickled
    return None


class _WithoutInit:
    """Pickles an exception whose `__init__` takes other arguments than it passes on."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> "tuple[Any, ...]":
        def rebuild(kind: Any, arguments: "tuple[Any, ...]") -> Any:
            error = kind.__new__(kind)
            error.args = arguments
            return error

        return rebuild, (type(self._error), self._error.args), vars(self._error)


def _pickled(value: object) -> bytes:
    if type(value) in _ATOMS:
        return pickle.dumps(value)
    import cloudpickle

    data: bytes = cloudpickle.dumps(value)
    return data


def _send(data: bytes) -> None:
    sent = os.write(DESCRIPTOR, data)
    while sent < len(data):
        sent += os.write(DESCRIPTOR, memoryview(data)[sent:])


if __name__ == "__main__":
    sys.exit(main())
