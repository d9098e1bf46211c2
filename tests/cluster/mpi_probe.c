/* Each rank appends what it sees to JOB.ranks, and then waits until the file JOB.go exists. */
#define _GNU_SOURCE
#include <mpi.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : "unset"; }

int main(int argc, char **argv) {
    int rank, size, sum, threads = 0;
    char host[256], path[256];
    cpu_set_t cpus;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
#pragma omp parallel reduction(+ : threads)
    threads++;
    gethostname(host, sizeof host);
    sched_getaffinity(0, sizeof cpus, &cpus);

    snprintf(path, sizeof path, "%s.ranks", variable("PQ_JOB_ID"));
    FILE *report = fopen(path, "a");
    fprintf(report, "{\"rank\": %d, \"size\": %d, \"sum\": %d, \"threads\": %d, \"host\": \"%s\", ",
            rank, size, sum, threads, host);
    fprintf(report, "\"gpus\": \"%s\", \"amd\": \"%s\", \"note\": \"%s\", \"tmpdir\": \"%s\", ",
            variable("CUDA_VISIBLE_DEVICES"), variable("ROCR_VISIBLE_DEVICES"), variable("NOTE"),
            variable("TMPDIR"));
    fprintf(report, "\"cpus\": [");
    for (int cpu = 0, listed = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) fprintf(report, listed++ ? ", %d" : "%d", cpu);
    fprintf(report, "]}\n");
    fclose(report);

    snprintf(path, sizeof path, "%s.go", variable("PQ_JOB_ID"));
    while (access(path, F_OK)) usleep(50000);
    printf("rank %d is done\n", rank);
    return MPI_Finalize();
}
