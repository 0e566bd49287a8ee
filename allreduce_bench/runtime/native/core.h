/* The native core replays tapes and times them. It holds no algorithm and needs neither Python's
 * nor MPI's headers. binding.py mirrors these structures field for field. */
#ifndef ARB_CORE_H
#define ARB_CORE_H

#include <stdatomic.h>

#include "tape.h"

/* A positive status is the library's own error code. */
enum arb_status { ARB_OK = 0, ARB_ABORTED = -1, ARB_TIMED_OUT = -2, ARB_PAUSED = -3,
                  ARB_UNREAD = -4, ARB_OTHER_LENGTH = -5 };

/* MPI's handles are ints in some libraries and pointers in others. They always travel in integer
 * registers here, where either width is read correctly. */
typedef intptr_t arb_handle;
typedef int (*arb_start)(void *, int, arb_handle, int, int, arb_handle, void *);

struct arb_wire {
    arb_start isend, irecv;
    int (*test)(void *, int *, void *);
    int (*iprobe)(int, int, arb_handle, int *, void *);
    int (*barrier)(arb_handle);
    int (*finalized)(int *);
    union { /* the library's own collective */
        int (*reduce)(void *, void *, int, arb_handle, arb_handle, arb_handle);
        int (*gather)(void *, int, arb_handle, void *, int, arb_handle, arb_handle);
    };
    arb_handle comm, byte, type, op;
};

struct arb_job {
    struct arb_tape *tapes;
    size_t length;
    struct arb_wire wire;
    struct arb_arithmetic arithmetic;
    int32_t oversubscribed; /* more nodes than cores: yield instead of spinning */
    double timeout;  /* seconds that one wait may last */
    _Atomic int32_t *abort;
    _Atomic int64_t awaited; /* for diagnosis: the peer being waited for, or -1 */
    void *input;
    /* Tapes can serve a shorter vector than they were made for. Its blocks then lie `pitch` bytes
     * apart, and the call covers `extent` bytes of each. Otherwise both are 0. */
    size_t pitch, extent;
    /* Where a call has got to. */
    size_t tape, pass, next;
    uintptr_t base[ARB_BASES];
    int64_t left; /* of the extent */
    double deadline;
    int32_t pending; /* messages that the library has not completed */
    int32_t hook;    /* in a pause: the hook to run, or -1 */
    void *memory;    /* and its target */
    size_t bytes;
    double began; /* the last sample of arb_time */
};

/* A call returns ARB_PAUSED at a hook, and now and then in a long wait so that the caller can
 * handle signals. arb_resume goes on from there. */
int arb_call(struct arb_job *job, void *output);
int arb_resume(struct arb_job *job);
/* Copy from another process, where the system allows that. */
int arb_read(int pid, void *to, uintptr_t from, size_t bytes);
int arb_time(struct arb_job *job, void *output, struct arb_job *barrier, const void *source,
             size_t bytes, size_t samples, size_t calls, double *seconds);

#endif
