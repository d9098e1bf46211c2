/* For LD_PRELOAD: a quota on the files under QUOTA_FOLDER, which statvfs does not show.
   While the file QUOTA_FOLDER.spent exists, writes fail. While QUOTA_FOLDER.late exists, they are
   slow and get dropped, and only the next close or fsync fails, as on NFS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((long (*)())dlsym(RTLD_NEXT, #name))

static int has_dropped;

static int applies(int descriptor, const char *ending) {
    const char *folder = getenv("QUOTA_FOLDER");
    char name[4096], path[4096] = "";
    if (!folder) return 0;
    sprintf(name, "/proc/self/fd/%d", descriptor);
    readlink(name, path, sizeof path - 1);
    sprintf(name, "%s.%s", folder, ending);
    return !strncmp(path, folder, strlen(folder)) && !access(name, F_OK);
}

static int refuse(void) { errno = EDQUOT; return -1; }

static int tells_late(int descriptor) {
    return has_dropped && applies(descriptor, "late") && has_dropped--;
}

ssize_t write(int descriptor, const void *data, size_t size) {
    if (applies(descriptor, "spent")) return refuse();
    if (!applies(descriptor, "late")) return REAL(write)(descriptor, data, size);
    if (!memmem(data, size, "precious", 8)) sleep(2); /* the index, which is written last */
    has_dropped = 1;
    return size;
}
int fsync(int descriptor) { return tells_late(descriptor) ? refuse() : REAL(fsync)(descriptor); }
int close(int descriptor) {
    int fails = tells_late(descriptor), result = REAL(close)(descriptor);
    return fails ? refuse() : result;
}
