"""What a Snakemake job's result depends on, in a form that two runs of Snakemake can compare."""

import hashlib
import os
import pickle
from collections.abc import Container, Mapping
from types import CodeType
from typing import Any

# A digest for each part. None stands for what depends on files that its group has yet to make.
Recipe = dict[str, str | None]


def products(job: Any) -> list[str]:
    """Its outputs, or a name for it if it has none."""
    return list(map(str, job.output)) or [f"{job.rule.name} {sorted(job.wildcards_dict.items())}"]


def recipe(job: Any, cache: str, unmade: Container[str] = ()) -> Recipe:
    """`cache` is the folder of this run's copies of sources, whose name differs in each run."""
    rule = job.rule
    script = rule.script or rule.notebook
    script = script and os.path.join(str(rule.basedir), job.format_wildcards(str(script)))
    parts = {
        "code": (rule.name, rule.shellcmd, job.is_run and rule.run_func.__code__, rule.wrapper),
        "script": script and (script, _stamp(script)),
        "shell": job.shellcmd,
        "files": (job.input, job.output, job.log),
        "conda": job.conda_env and (job.conda_env.content, job.conda_env.name),
        "software": (job.container_img_url, job.env_modules and job.env_modules.names),
        **{f"resource {name}": value for name, value in job.resources.items()},
        **{f"param {index}": value for index, value in enumerate(job.params)},
        **{
            f"input {index}": "<TBD>" if str(path) in unmade else _stamp(path)
            for index, path in enumerate(job.input)
        },
    }
    texts = {name: _text(value).replace(cache, "") for name, value in parts.items()}
    return {
        name: None if "<TBD>" in text else _digest(text.encode(errors="backslashreplace"))
        for name, text in texts.items()
    }


def is_same(old: Recipe, new: Recipe) -> bool:
    return all(old.get(name, "") in (None, new.get(name)) for name in old.keys() | new.keys())


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _text(value: Any) -> str:
    """Values that differ give texts that differ, which `repr` does not promise for large tables."""
    if isinstance(value, str | os.PathLike):
        return repr(str(value))
    if isinstance(value, CodeType):  # without its line numbers, which other rules' edits move
        return _text((value.co_code, value.co_consts, value.co_names))
    if isinstance(value, Mapping):
        return f"{{{_text(list(value.items()))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{sorted(map(_text, value))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    try:
        return _digest(pickle.dumps(value))
    except Exception:  # pickling runs the value's own code
        return repr(value)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
