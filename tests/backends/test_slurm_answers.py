"""sbatch's answers among a site's own words, and the reasons for which a job pends."""

import pytest

from autoalloc.backends.base import Accepted, Order, Rejected, Unknown
from autoalloc.backends.host import Completed, Place
from autoalloc.backends.slurm import reasons
from autoalloc.backends.slurm.answers import read_submission
from autoalloc.backends.slurm.omit import OMISSIBLE
from autoalloc.backends.slurm.sbatch import batch_script, omissible, sbatch_command
from autoalloc.queue import Queue
from pilot.model.errors import Refused
from pilot.queuefile.parse import parse_config

BANNERS = [
    "",
    "Two-factor authentication changes on Monday.",
    "-----\nScratch is temporarily unavailable; logins timed out. Try again later.\n-----",
    "--> Enforcing max jobs per user...OK\n--> Verifying that no project has expired... OK",
    "Reminder: at most 3 jobs per user. Jobs must not use --mem=0.",
]
POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
NEVER, LATER, FULL = (True, False), (False, False), (False, True)
PLACE = Place("/a", "/b", ("pq",))


def as_errors(text):
    return "".join(f"sbatch: error: {line}\n" for line in text.splitlines())


@pytest.mark.parametrize("banner", BANNERS)
@pytest.mark.parametrize(
    ("words", "verdict", "meaning"),
    [
        ("Give an account.", "Invalid account or account/partition combination specified", NEVER),
        ("", "Unable to contact slurm controller (connect failure)", LATER),
        ("", "Protocol authentication error", LATER),
        ("", "Required partition not available (inactive or drain)", LATER),
        ("", "System submissions disabled", LATER),
        ("", "Unable to create job record, try again", LATER),
        ("", "Invalid authentication credential", LATER),
        ("", "Failed to connect to authentication agent", LATER),
        ("", "Unable to connect to database", LATER),
        ("QOSMaxNodePerUserLimit", POLICY, NEVER),
        ("AssocGrpGRES", POLICY, NEVER),
        ("MaxCpuPerAccount", POLICY, NEVER),
        ("QOSGrpSubmitJobsLimit", POLICY, FULL),
        ("MaxSubmitJobsPerAccount", POLICY, FULL),
        ("You already have the maximum of 3 jobs in this queue.", "Unspecified error", FULL),
        ("Too many pending jobs", "Access/permission denied", FULL),
        ("Job limit reached for user ann", "Unspecified error", FULL),
        ("You may only have 2 interactive jobs at a time", "Unspecified error", FULL),
        ("User ann has 50 jobs queued; the limit is 50", "Unspecified error", FULL),
        ("Number of submitted jobs exceeds the limit of 20", "Unspecified error", FULL),
        ("Too many GPU jobs", "Unspecified error", FULL),
        ("Only 1 node jobs may use this partition", "Unspecified error", NEVER),
        ("Per-job limit of 4 GPUs exceeded", "Unspecified error", NEVER),
        ("Your request exceeds the per job limit on memory", "Unspecified error", NEVER),
        ("The time limit of jobs in debug is 30 minutes", "Unspecified error", NEVER),
        ("Too many GPUs for jobs in this partition", "Unspecified error", NEVER),
        ("Project p1 has expired", POLICY, NEVER),
        ("Jobs over 4 hours are not allowed", "Unspecified error", NEVER),
        ("Submissions are suspended until noon", "Unspecified error", LATER),
        ("The project database is temporarily unavailable", "Unspecified error", LATER),
        ("Wrong phase of the moon", "Unspecified error", NEVER),
    ],
)
def test_an_error_is_judged_by_its_own_line(banner, words, verdict, meaning):
    own = as_errors(f"{words}\nBatch job submission failed: {verdict}".strip())
    for stdout, stderr in ((banner, own), ("", as_errors(banner) + own), (f"{banner}\n{own}", "")):
        assert read_submission(Completed(1, stdout, stderr)) == Rejected(own.strip(), *meaning)


@pytest.mark.parametrize("banner", BANNERS)
def test_a_wrapper_s_or_a_client_filter_s_refusal_needs_no_verdict(banner):
    said = "--> Submission error: too many jobs in queue gpu"
    for stderr in ("", "sbatch: error: cli_filter plugin terminated with error"):
        done = Completed(1, f"{banner}\n{said}\nHave a nice day\n", stderr)
        assert read_submission(done) == Rejected(said, *FULL)


def test_an_id_counts_only_if_it_is_certain():
    assert read_submission(
        Completed(0, "2026\nSubmitted batch job 7 on cluster a\n3\n", "")
    ) == Accepted("7")
    assert read_submission(Completed(0, "\x1b[1mWelcome\n\x1b[0m7\nBye\n", "error: x")) == Accepted(
        "7"
    )
    assert isinstance(read_submission(Completed(0, "7\n2026\n", "")), Unknown)
    assert isinstance(read_submission(Completed(1, "7\n", "logger: not found")), Unknown)
    cut_off = as_errors("Batch job submission failed: Received zero length message")
    assert isinstance(read_submission(Completed(1, "", cut_off)), Unknown)
    assert isinstance(read_submission(Completed(124, "Welcome", "")), Unknown)
    swallowed = Completed(
        0, "2026\n", as_errors("Batch job submission failed: Invalid qos specification")
    )
    assert read_submission(swallowed).permanent


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--gres is not supported here", "omit: [gres]"),
        ("Do not use --mem or --exclusive", "omit: [mem, exclusive]"),
        ("--mem-per-cpu is not allowed", None),
        ("--export is not allowed", None),  # the user's own
    ],
)
def test_a_refusal_of_pq_s_own_option_suggests_omit(words, advice):
    queue = Queue("q", "slurm", walltime=60, gpus=1, mem=1, extra_args=("--export=ALL",))
    options = omissible(sbatch_command(Order(queue, 1, "pq-1", 1), PLACE), queue)
    message = read_submission(Completed(1, "", as_errors(words)), options).message
    assert advice in message if advice else "omit" not in message


@pytest.mark.parametrize("name", OMISSIBLE)
def test_an_omitted_option_reaches_neither_sbatch_nor_srun(name):
    def words(*omit):
        keys = {"walltime": 600, "cpus": 2, "gpus": 1, "mem": 1, "exclusive": True, "omit": omit}
        order = Order(Queue("q", "slurm", **keys), 1, "pq-1", 1, ("cn1",), min_walltime=61)
        srun = batch_script(order, PLACE).partition("\nsrun ")[2]
        return {word.partition("=")[0] for word in [*sbatch_command(order, PLACE), *srun.split()]}

    assert words() - words(name) == {f"--{name}"} - {"--gpus-per-node"}


def test_what_cannot_be_omitted_is_refused_with_what_can():
    with pytest.raises(Refused, match=r"nodes.* cannot be omitted.*gres"):
        parse_config("queues: {q: {backend: slurm, walltime: 1h, omit: nodes}}", "file")


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        (
            "hopeless",
            "QOSMaxWallDurationPerJobLimit AssocMaxMemPerNode QOSMinGRES AssocGrpCPUMinutesLimit "
            "QOSGrpBillingMinutes AssocGrpWallLimit QOSMaxCpuMinutesPerJobLimit PartitionConfig "
            "JobHeldAdmin ReservationDeleted InvalidQOS",
        ),
        (
            "cap",
            "QOSMaxNodePerUserLimit QOSMaxGRESPerUser MaxCpuPerAccount MaxJobsPerAccount "
            "AssocGrpCPURunMinutesLimit MaxGRESRunMinsPerUser AssocMaxJobsLimit QOSGrpMemLimit",
        ),
        ("busy", "Resources ReqNodeNotAvail"),
        (None, "Priority PartitionDown BeginTime Licenses Reservation QOSUsageThreshold None"),
    ],
)
def test_reasons(kind, codes):
    tests = {
        "hopeless": reasons.is_hopeless,
        "cap": reasons.is_cap,
        "busy": reasons.is_about_busy_nodes,
    }
    for code in codes.split():
        assert [name for name, test in tests.items() if test(code)] == [kind] * bool(kind), code
