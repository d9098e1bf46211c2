"""Which program a command's name stands for."""

import os


def test_each_task_searches_its_own_path_from_its_own_folder(shared):
    for task in "12":
        program = shared.cwd / task / "bin" / "program"
        program.parent.mkdir(parents=True)
        program.write_text(f"#!/bin/sh\necho of {task}\n")
        program.chmod(0o755)
    (shared.cwd / "0").mkdir()

    def output(array, search, *options):
        path = f"PATH={search}:{os.defpath}"
        options = ("--array", array, "--max-parallel", 1, "--env", path, *options)
        return shared("run", *options, "program").stdout

    assert output("1-2", f"{shared.cwd}/{{task}}/bin") == "of 1\nof 2\n"
    assert output("0,2", f"bin:{shared.cwd}/1/bin", "--cwd", "{task}") == "of 1\nof 2\n"
