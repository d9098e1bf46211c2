/* Stands in for libnvidia-ml.so.1: two H200s, with the figures that driver 580 gave for one.

   The folder in $NVML_FOLDER says what goes on. A file named after a live process holds its GPU,
   its bytes and its use in percent. The files `mute`, `vague` and `hung` make the driver refuse
   every question, keep each process's figures to itself, or never answer. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
typedef unsigned long long u64;
struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
struct sample { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; };
struct user { unsigned pid; u64 bytes; unsigned use; };

static const u64 TOTAL = 150754820096, DRIVER_RESERVE = 660078592, NOW = 1798199657816803;
static const u64 NINE_SECONDS = 9199126;

static int is_set(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_FOLDER"), name);
    return access(path, F_OK) == 0;
}

static int users_of(long handle, struct user *users) {
    int count = 0;
    while (is_set("hung")) usleep(50000);
    DIR *folder = opendir(getenv("NVML_FOLDER"));
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        char path[4096];
        struct user user = {atoi(entry->d_name)};
        long gpu;
        snprintf(path, sizeof path, "%s/%s", getenv("NVML_FOLDER"), entry->d_name);
        FILE *file = user.pid && kill(user.pid, 0) == 0 ? fopen(path, "re") : NULL;
        if (!file) continue;
        if (fscanf(file, "%ld %llu %u", &gpu, &user.bytes, &user.use) == 3 && gpu + 1 == handle)
            users[count++] = user;
        fclose(file);
    }
    if (folder) closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return index < 2 ? OK : INVALID;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    snprintf(name, size, "NVIDIA H200");
    return OK;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%lx4eca7c8-5658-fe43-6880-fdff3db0130d", 9 + handle);
    return OK;
}

int nvmlDeviceGetMemoryInfo(long handle, u64 *memory) {
    struct user users[256];
    u64 used = DRIVER_RESERVE;
    for (int n = users_of(handle, users); n--;) used += users[n].bytes;
    memory[0] = TOTAL, memory[1] = TOTAL - used, memory[2] = used;
    return is_set("mute") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    struct user users[256];
    rates[0] = rates[1] = 0;
    for (int n = users_of(handle, users); n--;)
        if (users[n].use) rates[0] = 98, rates[1] = 7;
    return is_set("mute") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *out) {
    struct user users[256];
    unsigned room = *count, found = *count = users_of(handle, users);
    if (is_set("mute")) return NOT_SUPPORTED;
    if (found > room) return TOO_SMALL;
    for (unsigned n = 0; n < found; n++)
        out[n] = (struct process){users[n].pid, is_set("vague") ? -1 : users[n].bytes, -1, -1};
    return OK;
}

/* A process that sleeps still has a sample, from when it took its memory. */
int nvmlDeviceGetProcessUtilization(long handle, struct sample *out, unsigned *count, u64 since) {
    struct user users[256];
    unsigned room = *count, found = *count = users_of(handle, users);
    if (is_set("mute") || is_set("vague")) return NOT_SUPPORTED;
    if (!found) return NOT_FOUND;
    if (!out || found > room) return TOO_SMALL;
    for (unsigned n = 0; n < found; n++)
        out[n] = users[n].use ? (struct sample){users[n].pid, NOW, users[n].use, 3}
                              : (struct sample){users[n].pid, NOW - NINE_SECONDS, 1};
    return OK;
}
