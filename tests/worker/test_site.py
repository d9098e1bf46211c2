"""What the site added to a batch job, and who is blamed when its memory runs out."""

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from pilot.worker.environment.site import find_site
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.process.memory_kills import Use, culprits
from pilot.worker.task.files import RunFiles, make_job_id_folders

SLURM = BATCH_SYSTEMS["slurm"]
SERVER = {"PATH": "/bin", "KRB5CCNAME": "login", "OWN": "server's", "SCRATCHDIR": "/mine"}
JOB = SERVER | {
    **{"PATH": "/site:/bin", "KRB5CCNAME": "node", "SLURM_TMPDIR": "/local/7", "JOB_TMP": "/ssd/7"},
    **{"SLURM_NTASKS": "64", "SLURM_STEP_ID": "0", "OMP_NUM_THREADS": "64", "PMI_FD": "5"},
    **{"TMPDIR": "/tmp", "SLINGSHOT_VNIS": "9", "SLURM_MPI_TYPE": "none", "MKL_NUM_THREADS": "64"},
}
SETTINGS = {"PMIX_MCA_gds": "hash", "SLURM_MPI_TYPE": "pmix", "MKL_NUM_THREADS": "1"}


def test_what_the_job_gained_reaches_a_task_and_its_size_does_not():
    site = find_site(SLURM, "7", JOB, SERVER, ["JOB_TMP"])
    task = {"PATH": "/own:/bin", "KRB5CCNAME": "login", "OWN": "task's", "TMPDIR": "/home/tmp"}
    site.apply(task)
    assert task == {
        **{"PATH": "/site:/own:/bin", "KRB5CCNAME": "node", "OWN": "task's", "TMPDIR": "/home/tmp"},
        **{"SLURM_TMPDIR": "/local/7", "JOB_TMP": "/ssd/7", "SLINGSHOT_VNIS": "9"},
    }
    assert site.scratch == {"SLURM_TMPDIR": "/local/7", "JOB_TMP": "/ssd/7"}


def test_the_site_s_settings_for_launchers_and_libraries_are_passed_on():
    assert find_site(SLURM, "7", SERVER | SETTINGS, SERVER).apply({}) == SETTINGS


def test_a_worker_started_by_hand_passes_on_only_the_known_kinds():
    task = {"PATH": "/own", "SCRATCHDIR": "/mine"}
    set_outright = find_site(SLURM, "7", JOB, None).apply(task)
    assert sorted(set_outright) == ["KRB5CCNAME", "SLINGSHOT_VNIS", "SLURM_TMPDIR", "TMPDIR"]
    assert task["PATH"] == "/own"
    assert not find_site(None, "", JOB, None).apply({})


class _Waits:
    def work(self, run, work, then):
        then(work())


def test_a_run_removes_only_what_it_made_and_follows_no_link(tmp_path):
    kept = tmp_path / "kept"
    (kept / "inner").mkdir(parents=True)
    files = RunFiles(str(tmp_path), 1)
    for name in ("linked", "replaced"):
        files.make_folder(f"{tmp_path}/site/{name}")
    files.make_folder(str(kept), may_exist=True)
    (tmp_path / "site" / "linked" / "link").symlink_to(kept)
    (tmp_path / "site" / "replaced").rmdir()
    (tmp_path / "site" / "replaced").symlink_to(kept)
    for path, may_exist in ((kept, False), (tmp_path / "site" / "replaced", True)):
        with pytest.raises(LaunchError, match="scratch folder"):
            files.make_folder(str(path), may_exist)
    files.remove(_Waits(), 1, lambda: None)
    assert (kept / "inner").is_dir()
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["replaced"]


def test_a_folder_named_after_the_batch_job_is_made_for_the_task_s_id(tmp_path):
    (tmp_path / "me" / "job_7").mkdir(parents=True)
    (tmp_path / "file_7").mkdir()
    (tmp_path / "file_99").touch()
    own, body = (
        {b"SLURM_JOB_ID": b"99", b"USER": b"me"},
        "cd %s/$USER/job_${SLURM_JOB_ID}/x %s/$SLURM_JOB_ID",
    )
    make_job_id_folders((body % (tmp_path, tmp_path)).encode(), own, {"SLURM_JOB_ID": "7"})
    assert sorted(path.name for path in tmp_path.rglob("*99")) == ["file_99", "job_99"]
    with pytest.raises(LaunchError, match="expects the site"):
        make_job_id_folders(f"{tmp_path}/file_$SLURM_JOB_ID".encode(), own, {"SLURM_JOB_ID": "7"})


@pytest.mark.parametrize(
    ("uses", "victim", "blamed"),
    [
        ([Use(1, 700, 600), Use(1, 0, 290)], 0, 1),  # the other has only what --mem leaves
        ([Use(1, 700, 600), Use(1, 0, 290)], 1, 1),
        ([Use(1, 700, 600), Use(1, 0, 10)], 1, 1),  # it has grown since it was measured
        ([Use(3, 0, 600), Use(1, 0, 290)], 0, 1),
        ([Use(1, 100, 500), Use(1, 0, 300), Use(1, 0, 90)], 1, 0),
    ],
)
def test_the_task_over_its_share_is_blamed(uses, victim, blamed):
    assert culprits(uses, [victim], 900) == [blamed]
