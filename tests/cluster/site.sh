# shellcheck shell=bash
# The tests' LAB_HOOK: what many sites add to a plain Slurm.

# A scratch folder for each job on each node, and a value that only its own node can give.
cat >task-prolog <<'PROLOG'
#!/bin/sh
scratch=/run/tmp/job.$SLURM_JOB_ID
mkdir -p "$scratch"
for name in SLURM_TMPDIR LOCAL_SCRATCH TMPDIR; do echo "export $name=$scratch"; done
echo "export SITE_NODE_KEY=key-of-$(uname -n)"
PROLOG
chmod 755 task-prolog
echo "TaskProlog=$PWD/task-prolog" >>slurm.conf

# Confined nodes have two CPUs on a larger machine too, since the tests count on that.
if [[ $LAB_CONFINE == *cores* ]]; then
    sed -i '/^NodeName=DEFAULT/s/Boards=.*ThreadsPerCore=[0-9]*/Sockets=1 CoresPerSocket=2 ThreadsPerCore=1/' slurm.conf
fi

eval "${PQ_TEST_HOOK:-}"
