"""What scripts' directives come to. `test_scripts.py` runs such scripts."""

import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.directives.merge import merged
from pilot.model.errors import Refused
from pilot.model.matching import Offer
from pilot.model.moments import seconds_until
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import api

G = 1 << 30


def recipe(name, partition, sizes=(1,), gpus=0, constraint=None, gpu_type=None, tags=(), **more):
    offer = Offer(8, gpus, nodes=max(sizes), tags=tags, time=3480.0)
    return {
        "name": name,
        "partition": partition,
        "constraint": constraint,
        "gpu_type": gpu_type,
        "sizes": sizes,
        "offer": tuple(offer),
        **{"backend": "local", "is_remote": False, "walltime": 3600.0, "extra_args": ()},
        **dict.fromkeys(("exclusive", "hyperthreads", "pinned_only"), False),
    } | more


SITE = (
    recipe("wide", "cpu", (2, 4), constraint="mc"),
    recipe("small", "cpu", constraint="mc&ib"),
    recipe("v100", "gpu", (1, 2), gpus=4, gpu_type="v100"),
    recipe("a100", "gpu", (1, 2), gpus=4, gpu_type="a100", tags=("nvlink",)),
)
BARE = {"resources": {}, "notifies": False}
EQUIPPED = {"resources": {"abaqus": 10, "nastran": 20}, "notifies": True}


def read(text, site=SITE, workers=(), settings=BARE, **typed):
    data = text if isinstance(text, bytes) else text.encode()
    server = api(lambda method, *_: {"recipes": site, "settings": settings}.get(method, workers))
    return merged("job.sh", data, typed, server, Folder())


def shape(text, **settings):
    """Nodes, and each one's ranks, CPUs and GPUs."""
    options = read(text, **settings).options
    return tuple(options.get(key) for key in ("nodes", "ranks_per_node", "cpus", "gpus"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("#SBATCH -N2", (2, 1, 1, None)),
        ("#SBATCH -c 4", (1, 1, 4, None)),
        ("#SBATCH -N 2 -n 4 -c 2", (2, 2, 4, None)),
        ("#SBATCH --nodes 2 --tasks-per-node=3", (2, 3, 3, None)),
        ("#SBATCH -n 8 --ntasks-per-node=4", (2, 4, 4, None)),
        ("#SBATCH -n 8", (1, 8, 8, None)),
        ("#SBATCH -n 8 -c 4", (4, 2, 8, None)),
        ("#SBATCH -N 1-4 -n 16", (2, 8, 8, None)),
        ("#SBATCH -n 11", (2, 6, 6, None)),
        ("#SBATCH -N 4 -n 6", (4, 2, 2, None)),
        ("#SBATCH -N 1,4 -n 16", (4, 4, 4, None)),
        ("#SBATCH --exclusive -n 4 -c 4", (2, 2, None, None)),
        ("#SBATCH -N 4 -n 2", (2, 1, 1, None)),
        ("#SBATCH -N 2 --exclusive --ntasks-per-node 2", (2, 2, None, None)),
        ("#SBATCH --gres=gpu", (1, 1, 1, 1)),
        ("#SBATCH --gres=gpu:2 --cpus-per-gpu=3", (1, 1, 6, 2)),
        ("#SBATCH --gpus=8", (2, 1, 1, 4)),
        ("#SBATCH -N2 -n4 --gpus-per-task=2", (2, 2, 2, 4)),
        ("#PBS -l select=2:ncpus=8:mpiprocs=4:ngpus=1", (2, 4, 8, 1)),
        ("#PBS -l select=2:ncpus=4", (2, 1, 4, None)),
        ("#PBS -l select=16:ncpus=1", (2, 8, 8, None)),
        ("#PBS -l select=8:ncpus=2", (4, 2, 4, None)),
        ("#PBS -l select=2:ncpus=1 -l place=scatter", (2, 1, 1, None)),
        ("#PBS -l select=1:ncpus=4+1:ncpus=4,place=excl", (2, 1, None, None)),
        ("#PBS -l nodes=2:ppn=4:gpus=1", (2, 4, 4, 1)),
        ("#PBS -lncpus=6", (1, 1, 6, None)),
        ("#PBS -l ncpus=16,ngpus=8", (2, 8, 8, 4)),
        ("#PBS -l select=4", (4, 1, None, None)),
        ("#PBS -l select=2:mpiprocs=4", (2, 4, None, None)),
        ("#PBS -l select=16", (2, 8, 8, None)),
    ],
)
def test_amounts_become_amounts_per_node(line, expected):
    assert shape(line) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("#SBATCH -t 90", {"time": "5400s"}),
        ("#SBATCH -t 10:30", {"time": "660s"}),
        ("#SBATCH -t 1:30:00", {"time": "5400s"}),
        ("#SBATCH -t 1-2", {"time": "93600s"}),
        ("#SBATCH -t 0-2:30", {"time": "9000s"}),
        ("#SBATCH -t UNLIMITED", {"time": None}),
        ("#PBS -l walltime=90", {"time": "90s"}),
        ("#PBS -l walltime=10:30", {"time": "630s"}),
        ("#PBS -l walltime=48:00:00", {"time": "172800s"}),
        ("#SBATCH --mem=1024", {"mem": f"{G}B"}),
        ("#SBATCH --mem=0", {"mem": None}),
        ("#SBATCH -n2 -c2 --mem-per-cpu=1g", {"mem": f"{4 * G}B"}),
        ("#SBATCH --gres=gpu:2 --mem-per-gpu=1G", {"mem": f"{2 * G}B"}),
        ("#PBS -l mem=1024", {"mem": "1024B"}),
        ("#PBS -l mem=1kw", {"mem": "8192B"}),
        ("#PBS -l select=2:ncpus=2:mem=4gb", {"mem": f"{4 * G}B"}),
        ("#PBS -l nodes=2,mem=4GB", {"mem": f"{2 * G}B"}),
        ("#SBATCH -a 1-9:2%3", {"array": "1-9:2", "max_parallel": "3"}),
        ("#PBS -J 1-9:2", {"array": "1-9:2", "max_parallel": None}),
        ("#PBS -t 1-9%2", {"array": "1-9", "max_parallel": "2"}),
        ("#SBATCH -J 'two words' # it's a comment", {"name": "two words"}),
        ("#SBATCH -J first\n#SBATCH --job=last", {"name": "last"}),
        ("#SBATCH -o %x-%j%%.log", {"stdout": "{name}-{job}%.log", "stderr": "{name}-{job}%.log"}),
        ("#SBATCH -a 1-2 -o %A.%a -e %j", {"stdout": "{job}.{task}", "stderr": "{job}_{task}"}),
        ("#SBATCH -o /dev/null", {"stdout": "none", "stderr": "none"}),
        ("#SBATCH -o %4j-%N", {"stdout": "{job:4}-{node:short}"}),
        ("#SBATCH --signal=B:TERM", {"signal": "TERM@60s"}),
        (
            "#SBATCH --nice --time-min=5 -i in",
            {"priority": -100, "min_time": "300s", "stdin": "in"},
        ),
        ("#PBS -J 1-9 -W max_run_subjobs=2", {"max_parallel": "2"}),
        ("#PBS -o out.txt", {"stdout": "out.txt", "stderr": None}),
        ("#PBS -j oe -o host:/a/^array_index^", {"stdout": "/a/{task}", "stderr": "/a/{task}"}),
        ("#PBS -j oe", {"stdout": "pq-{job}.out", "stderr": "pq-{job}.out"}),
        (":\n\t#PBS -N a \\\n  -o b", {"name": "a", "stdout": "b"}),
        ("#PBS -e logs/", {"stderr": "logs/{name}.e{job}"}),
        ("#SBATCH --no-requeue -D sub", {"max_restarts": 0, "cwd": "sub"}),
        ("#PQ --each-node --tag a --tag=b", {"each_node": True, "tags": ("a", "b")}),
        ("#pq --Max_Parallel 2 --name a#b", {"max_parallel": "2", "name": "a#b"}),
    ],
)
def test_each_system_keeps_its_own_meanings(line, expected):
    result = read(line)
    assert {key: result.options.get(key) for key in expected} == expected
    assert result.notes == []


@pytest.mark.parametrize(
    ("line", "queues"),
    [
        ("#SBATCH -p cpu", ["small"]),
        ("#SBATCH -p cpu -N 2", ["wide"]),
        ("#SBATCH -p cpu -N 9", ["wide", "small"]),  # so that each gives its reason
        ("#SBATCH -p gpu", ["v100", "a100"]),
        ("#SBATCH -p wide", ["wide"]),
        ("#SBATCH --gres=gpu:a100:2", ["a100"]),
        ("#SBATCH -C ib&mc", ["small"]),
        ("#SBATCH -C 'nvlink|knl'", ["a100"]),
        ("#SBATCH -N 2", None),
        ("#PBS -q gpu@server -l select=1:ngpus=1:nvlink", ["a100"]),
    ],
)
def test_partitions_and_constraints_choose_queues(line, queues):
    assert read(line).options.get("alloc") == queues


def test_workers_names_and_tags_stand_in_for_queues():
    worker = {"allocs": ("big",), "tags": ("ib",)}
    options = read("#SBATCH -p big -C ib", site=(), workers=[worker]).options
    assert (options["alloc"], options["tags"]) == (["big"], ("ib",))


def test_the_command_line_wins_over_pq_lines_and_those_over_the_rest():
    script = "#SBATCH -J slurm -t 5 -p nowhere -a 1-9%2\n#PQ --name own --time 9m --env A=1\n"
    options = read(script, name="typed", alloc="wide", each_line="x", env=("A=2",)).options
    assert options.pop("env")[-2:] == ("A=1", "A=2")
    assert options == {"name": "typed", "time": "9m", "alloc": "wide", "each_line": "x"}


def test_what_wins_changes_what_follows_from_it():
    assert shape("#SBATCH -N 2 -n 8", nodes="4") == ("4", 2, 2, None)
    assert shape("#SBATCH -N 2 -n 8 -c 2", ranks_per_node="3") == (2, "3", 6, None)


@pytest.mark.parametrize(
    ("line", "enough", "too_little"),
    [
        ("#SBATCH -x cn[1-2]", "--exclude=cn[1-2]", "--nodelist=cn[1-2]"),
        ("#SBATCH -w cn1", "--nodel cn1", "-w cn2"),
        ("#SBATCH -L abaqus:2", "-Labaqus:2", "-Labaqus:2 -Lansys"),
        ("#SBATCH -C [a*1&b*1]", "-C [a*1&b*1]", "-J [a*1&b*1]"),
        ("#SBATCH --tmp=2048", "--tmp=2G", "--tmp=2047"),
        ("#SBATCH --gres=nvme", "--gres=gpu:1,nvme", "-Jnvme"),
        ("#SBATCH --gres=nvme:10", "--gres nvme:fast:500", "--gres=nvme:9"),
        ("#SBATCH --gres=nvme:fast:1024M", "--gres=nvme:fast:1G", "--gres=nvme:slow:1G"),
        ("#SBATCH --tres-per-task=gres/nic=2", "--gres=nic:2", "--gres=nic"),
        ("#PBS -l jobfs=1gb", "-l wd,jobfs=100gb", "-l jobfs=1000mb"),
        ("#PBS -l abaqus=5", "-labaqus=5", "-l abaqus=4"),
        ("#PBS -l software=abaqus", "-l software=abaqus", "-l software=ansys"),
        ("#PBS -l storage=a+b", "-l storage=b+c+a", "-l storage=a"),
        ("#PBS -l ib=True", "-l ib=true", "--exclusive -N"),
    ],
)
def test_what_only_an_allocation_can_ask_for_chooses_the_queue_that_does(line, enough, too_little):
    short = recipe("short", "cpu", extra_args=too_little.split())
    site = (short, recipe("has", "cpu", extra_args=enough.split()))
    assert read(line, site).options["alloc"] == ["has"]
    with pytest.raises(Refused, match="line 1: only an allocation"):
        read(line, [short])
    assert read(line, site, alloc="has").notes == []
    overridden = read(line, site, alloc="short")
    assert overridden.options["alloc"] == "short"
    assert "--alloc counts instead" in overridden.notes[0]


@pytest.mark.parametrize("line", ["#PBS -l select=1:ncpus=1:scratch=10gb", "#PBS -l scratch=10gb"])
def test_a_constraint_serves_a_smaller_size(line):
    small = recipe("small", "cpu", constraint="scratch=1gb")
    site = (small, recipe("large", "cpu", constraint="ib=true:scratch=1tb"))
    assert read(line, site).options["alloc"] == ["large"]
    with pytest.raises(Refused, match="line 1"):
        read(line, [small])


@pytest.mark.parametrize(
    ("line", "queue", "traits", "cpus"),
    [
        ("-N 1", {"exclusive": True}, (False, 8, 1), None),
        ("-N 1 -n 2", {"exclusive": True}, (False, 8, 1), 2),
        ("-p cpu -N 1 -n 2", {}, (True, 8, 1), None),
        ("-N 1 -n 2", {}, (True, 8, 1), 2),  # sbatch would take the default partition
        ("-p cpu -n 2", {}, (True, 8, 1), 2),
        ("-p cpu -N 1", {"is_remote": True}, (True, 8, 1), 1),
        ("-c 8", {}, (False, 8, 2), 8),
        ("-c 15", {}, (False, 8, 2), 8),
        ("-c 15 --hint=nomultithread", {}, (False, 8, 2), 15),  # which the server then refuses
    ],
)
def test_whole_nodes_and_threads_depend_on_the_site(
    tmp_path, monkeypatch, line, queue, traits, cpus
):
    monkeypatch.setenv("PQ_DIR", str(tmp_path))
    (tmp_path / "partitions-slurm.json").write_text(json.dumps({"cpu": traits, "": (0, 8, 1)}))
    site = [recipe("only", "cpu", backend="slurm", **queue)]
    assert read(f"#SBATCH {line}", site).options.get("cpus") == cpus


def test_a_time_of_the_whole_walltime_waits_for_a_new_allocation():
    found = read("#SBATCH -t 1:00:00 --signal=USR1@80")
    assert (found.options["time"], found.options["min_time"]) == ("3600s", "3400.0s")
    assert "only 58m" in found.notes[0]
    assert "min_time" not in read("#SBATCH -t 58").options
    assert "min_time" not in read("#SBATCH -t 61").options


def test_a_dependency_names_pq_s_jobs_only_where_nothing_else_has_ids(monkeypatch):
    monkeypatch.setenv("PATH", "")
    options = read("#SBATCH -d afterok:3:4,afterany:5").options
    assert (options["after"], options["after_any"]) == (("3", "4"), ("5",))
    site = [recipe("far", "cpu", backend="slurm", is_remote=True)]
    with pytest.raises(Refused, match="`--after 3 --after 4`"):
        read("#SBATCH -d afterok:3:4", site)
    assert read("#SBATCH -d aftercorr:3", site, after=("9",)).options["after"] == ("9",)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("#SBATCH -d aftercorr:3,afterok:4_7:5_*", {"after_each": ("3",), "after": ("4.7", "5")}),
        ("#SBATCH -d 4_0", {"after_any": ("4.0",)}),
        ("#PBS -W depend=afterok:4[7]:5[]", {"after": ("4.7", "5")}),
        ("#SBATCH -H", {"hold": True}),
        ("#PBS -h", {"hold": True}),
        ("#PQ --hold --or 'cpus=2 mem=1G'", {"hold": True, "alternatives": ("cpus=2 mem=1G",)}),
    ],
)
def test_parents_and_holds(monkeypatch, line, expected):
    monkeypatch.setenv("PATH", "")
    assert expected.items() <= read(line).options.items()


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"#SBATCH -b {form}"
            for form in ("%FT%T", "%F-%R", "%m/%d/%y-%R", "%m%d%yT%R", "%m.%d-%T", "%T")
        ),
        *(f"#PBS -a {day}%H%M" for day in ("%Y%m%d", "%y%m%d", "%d", "")),
    ],
)
def test_a_time_to_begin_keeps_its_system_s_meaning(line):
    meant = (datetime.now() + timedelta(hours=12)).replace(second=0)
    if meant.hour in range(4):  # when clocks may change
        meant += timedelta(hours=4)
    now = datetime.now().timestamp()
    begin = read(meant.strftime(line)).options["begin"]
    assert now + seconds_until(begin, now) == pytest.approx(int(meant.timestamp()), abs=0.01)


def test_a_licence_is_a_resource_where_the_server_counts_it():
    def options(line, site=SITE):
        return read(line, site, settings=EQUIPPED).options

    found = options("#SBATCH -L abaqus,nastran@db:12 -n 16")
    assert (found["resources"], found["nodes"]) == (("abaqus=1", "nastran=12"), 2)
    assert options("#PBS -l abaqus=5")["resources"] == ("abaqus=5",)
    site = [recipe("plain", "cpu"), recipe("paid", "cpu", extra_args=("-L", "ansys:2"))]
    found = options("#SBATCH -L abaqus:3,ansys:2", site)
    assert (found["resources"], found["alloc"]) == (("abaqus=3",), ["paid"])
    with pytest.raises(Refused, match="only an allocation can ask for the licence ansys:2"):
        options("#SBATCH -L abaqus:3,ansys:2")


@pytest.mark.parametrize(
    ("line", "settings", "notifies", "noted"),
    [
        ("#SBATCH --mail-type=end,FAIL", EQUIPPED, True, None),
        ("#SBATCH --mail-type=ALL", EQUIPPED, True, "ignored BEGIN, REQUEUE in"),
        ("#SBATCH --mail-type=BEGIN", EQUIPPED, False, "only of a job's end"),
        ("#SBATCH --mail-type=NONE", EQUIPPED, False, None),
        ("#SBATCH --mail-type=END", BARE, False, "no `server: notify`"),
        ("#PBS -m abe", EQUIPPED, True, "ignored b in"),
        ("#PBS -m n", EQUIPPED, False, None),
    ],
)
def test_mail_means_notify(line, settings, notifies, noted):
    found = read(line, settings=settings)
    assert found.options.get("notify", False) == notifies
    assert [noted in note for note in found.notes] == [True] * bool(noted)


def test_a_partition_includes_the_queues_that_later_limits_need():
    site = [recipe("short", "cpu"), recipe("long", "cpu", (2,), offer=Offer(8, nodes=2))]
    assert read("#SBATCH -p cpu", site, time="10m").options["alloc"] == ["short"]
    assert read("#SBATCH -p cpu", site, time="10m,4h").options["alloc"] == ["short", "long"]


def test_another_way_cannot_change_a_batch_script_s_layout():
    with pytest.raises(Refused, match="--or cannot change gpus"):
        read("#SBATCH --gres=gpu:1", alternatives=("gpus=0",))
    found = read("#SBATCH --mem-per-cpu=1G", alternatives=("mem=4G alloc=wide",))
    assert "SLURM_MEM_PER_CPU" not in found.needs.variables


def test_a_queue_for_pinned_tasks_takes_only_scripts_that_name_its_partition():
    site = [recipe("debug", "debug", pinned_only=True), recipe("long", "cpu", constraint="ib")]
    assert read("#SBATCH -p debug", site).options["alloc"] == ["debug"]
    assert read("#SBATCH -t 60", site).options["alloc"] == ["long"]


def test_qsub_s_variables_may_be_quoted():
    found = read("""#PBS -v "A='x,B=y'",HOME,C=1,D=,E=a=b""").options["env"][1:]
    assert found == ("A=x,B=y", "C=1", "D=", "E=a=b")


def test_export_adds_variables():
    found = read("#SBATCH --export=ALL,A=1,HOME,B=x=y")
    assert (found.options["env"][1:], found.notes) == (("A=1", "B=x=y"), [])


def test_ignored_lines_are_named():
    lines = [
        "#!/bin/sh",
        "#SBATCH --mail-user me@example.org -N 2",
        "##SBATCH -N 3",
        "  #SBATCH -N 4",
        "#PBS -l nodes=5",
        "#SBATCH -p anywhere",
        "# sbatch -N 6 would do too",
        "echo",
        "#SBATCH -N 7",
    ]
    result = read("\n".join(lines), site=())
    assert result.options["nodes"] == 2
    assert [note.split(":")[0] for note in result.notes] == [
        f"job.sh, line {line}" for line in (2, 4, 5, 6, 9)
    ]
    assert "--mail-user me@example.org" in result.notes[0]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("#PQ --node 2", "Did you mean '--nodes'"),
        ("#PQ --time 10", "ambiguous"),
        ("#PQ --cpus 1 --cpus 2", "line 2 too"),
        ("#PQ --name 'open", "quote"),
        ("#PQ --cpus", "no value"),
        ("#SBATCH \N{EN DASH}ntasks=2", "dash"),
        ("#SBATCH -t 1h", "not a time for Slurm"),
        ("#SBATCH -N $NODES", "not a whole number"),
        ("#SBATCH -N 2 -n 6 --ntasks-per-node=2", "do not fit"),
        ("#SBATCH --ntasks-per-gpu=2", "needs a number of GPUs"),
        ("#SBATCH --gres=gpu:1 --gpus=a:1,b:1", "one type"),
        ("#SBATCH -d afternotok:3", "no dependency like afternotok"),
        ("#SBATCH -d afterok:3?afterok:4", "just one"),
        ("#SBATCH --zone=b", "extra_args"),
        ("#SBATCH -x cn1", "only an allocation"),
        ("#SBATCH -C '[a*1&b*1]'", "only an allocation"),
        ("#SBATCH --propagate=STAK", "not a limit"),
        ("#SBATCH --open-mode=write", "neither"),
        ("#SBATCH --signal=KILL", "cannot catch"),
        ("#PBS -a 23:00", "not a time for PBS"),
        ("#PBS -a 2500", "not a time"),
        ("#SBATCH --begin=1600", "not a time"),
        ("#SBATCH -L abaqus", "only an allocation.*`server: resources`"),
        ("#PQ --or gpus", "KEY=VALUE"),
        ("#PBS -I", "interactive"),
        ("#PBS -W stagein=a@b:c", "nothing like stagein"),
        ("#PBS -W depend=afterok:3.server", "names no job of pq's"),
        ("#PBS -l software=abaqus", "only an allocation"),
        ("#SBATCH -a 9-1", "empty"),
        ("#SBATCH -p debug", "no queue has debug, only cpu, gpu"),
        ("#SBATCH -p cpu -C knl", "no queue has knl"),
        ("#SBATCH --gres=gpu:h100:1", "no queue has h100"),
        ("#PBS -l select=1:ncpus=2+1:ncpus=4", "chunks differ"),
    ],
)
def test_what_cannot_work_is_refused_with_its_line(line, said):
    with pytest.raises(Refused, match=f"job.sh, line 2: .*{said}"):
        read(f"#!/bin/sh\n{line}\n")


CLEAN = "#SBATCH --job-name=café\n#SBATCH --ntasks-per-node=2 --mem=2G\n#PQ --max-fails 3\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", " \t\n\n").encode(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("mem=2G", "MEM=2gb").replace("max-fails", "max_fails").encode(),
    ],
)
def test_however_a_script_was_saved(saved):
    assert read(saved)._replace(needs=None) == read(CLEAN)._replace(needs=None)


_PIECES = """
    -N -n -c -G -t -a -o -p -C -l -J -j -v --gres --mem --exclusive --nodes --array --signal
    0 1 3 99999999999 1-3 -1 gpu: gpu:a:2 % %9a {x} ' \\ = : , + | select= select=3: nodes=²
    --ntasks-per-gpu --gpus-per-task --tres-per-task -O -W -d -i depend= afterok: B: @ --export
    ncpus=0 mem= walltime= place=pack -- - oe -b -L -m -h now+ --or --mail-type
"""
_WORDS = st.sampled_from(_PIECES.split() + [" "] * 20)


@given(st.sampled_from(["#PQ", "#SBATCH", "#PBS"]), st.lists(_WORDS, max_size=9))
def test_any_line_gives_options_or_a_refusal(mark, words):
    try:
        assert isinstance(read(f"{mark} {''.join(words)}").options, dict)
    except Refused as error:
        assert str(error).startswith("job.sh, line 1: ")
