/* `timed_sleep SECONDS FILE` sleeps, and then appends to FILE when it began and when it ended. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    double began = now();
    if (count != 3) return 2;
    double seconds = atof(words[1]);
    struct timespec pause = {seconds, (seconds - (long)seconds) * 1e9};
    nanosleep(&pause, NULL);
    char line[64];
    int size = snprintf(line, sizeof line, "%.6f %.6f\n", began, now());
    return write(open(words[2], O_WRONLY | O_APPEND | O_CREAT, 0600), line, size) != size;
}
