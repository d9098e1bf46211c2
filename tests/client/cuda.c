/* A stand-in for NVIDIA's libcuda.so.1, with two devices and the context rules of cuda.h.
 * The functions without "cu" are for tests: they do what a framework or a kernel would. */
#include <stddef.h>

enum { DEVICES = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };
typedef struct { int users, error; } Context;

static Context contexts[DEVICES + 1]; /* the primary ones, and one as from cuCtxCreate */
static __thread Context *current;
static int is_initialized, created, questions;

#define ASKED questions++; if (!is_initialized) return NOT_INITIALIZED

int cuInit(unsigned flags) { is_initialized = 1; return 0; }
int cuDeviceGetCount(int *count) { ASKED; *count = DEVICES; return 0; }
int cuDeviceGet(int *device, int ordinal) { ASKED; *device = ordinal; return 0; }
int cuCtxGetCurrent(Context **context) { ASKED; *context = current; return 0; }
int cuCtxSetCurrent(Context *context) { ASKED; current = context; return 0; }
int cuCtxSynchronize(void) { ASKED; return current ? current->error : INVALID_CONTEXT; }
int cuDevicePrimaryCtxRelease(int device) { ASKED; contexts[device].users--; return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    ASKED;
    *flags = 0;
    *is_active = contexts[device].users > 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    ASKED;
    created += !contexts[device].users++;
    *context = &contexts[device];
    return 0;
}

/* Starts a kernel that is going to end with `error`, in a context that stays current. */
void launch(int context, int error) {
    is_initialized = 1;
    current = &contexts[context];
    if (!current->users) created++, current->users++;
    if (!current->error) current->error = error;
}

int count_created(void) { return created; }
int count_questions(void) { return questions; }
int count_users(int context) { return contexts[context].users; }
int current_context(void) { return current ? current - contexts : -1; }
