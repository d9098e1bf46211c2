/* For LD_PRELOAD: a file system that takes SLOW_MS for each lookup under SLOW_FOLDER. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void delay(const char *path) {
    const char *folder = getenv("SLOW_FOLDER"), *time = getenv("SLOW_MS");
    if (folder && time && path && !strncmp(path, folder, strlen(folder))) usleep(1000 * atoi(time));
}

#define REAL(name) ((int (*)())dlsym(RTLD_NEXT, #name))

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    delay(path);
    return REAL(open64)(path, flags, mode);
}
int stat64(const char *path, void *found) { delay(path); return REAL(stat64)(path, found); }
int statvfs64(const char *path, void *found) { delay(path); return REAL(statvfs64)(path, found); }
int mkdir(const char *path, unsigned mode) { delay(path); return REAL(mkdir)(path, mode); }
int chdir(const char *path) { delay(path); return REAL(chdir)(path); }
