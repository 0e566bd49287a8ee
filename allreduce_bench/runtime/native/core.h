/* The native core replays tapes and times them. It holds no algorithm and needs neither Python's
 * nor MPI's headers. binding.py mirrors these structures field for field. */
#ifndef ARB_CORE_H
#define ARB_CORE_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum arb_type { F32, F64, F16, BF16, I32, I64, I8, U8, ARB_TYPES };
/* SHARE is a / ranks; SHARE_SUM, which only floats have, is that plus b. */
enum arb_op { SUM, PROD, MIN, MAX, SHARE, SHARE_SUM, ARB_OPS };
enum arb_kind {
    SEND, RECEIVE, TEST, PUT, AWAIT, LEND, READ, FOLD, STREAM, REDUCE, GATHER, BARRIER, HOOK, STAMP
};
enum arb_base { FIXED, OUTPUT, INPUT, ARB_BASES };
/* A positive status is the library's own error code. */
enum arb_status { ARB_OK = 0, ARB_ABORTED = -1, ARB_TIMED_OUT = -2, ARB_PAUSED = -3,
                  ARB_UNREAD = -4, ARB_OTHER_LENGTH = -5 };

/* out = a op b over `bytes`; out may be a or b. */
typedef void (*arb_kernel)(void *out, const void *a, const void *b, size_t bytes, int64_t ranks);
/* By operator, for the best instruction set here whose vectors have at most `widest` bytes. */
const arb_kernel *arb_kernels(int type, int widest);
/* A copy that bypasses the caches, where the processor can. */
void arb_stream(char *to, const char *from, size_t bytes);
void arb_streamed(void); /* before anyone else may read it */

/* The address at[parity] from a base: a fixed one, or an offset into the caller's memory.
 * Shared slots come in pairs, and successive passes over a tape alternate between the two. */
struct arb_place {
    uintptr_t at[2], base, block; /* the last counts the job's `pitch` */
};

struct arb_instruction {
    int32_t kind, peer, tag, count; /* count: of sources or elements, or a hook's number */
    int32_t divided; /* 1 + the source of a fold that is first divided by the ranks, or 0 */
    size_t bytes;
    int64_t start; /* of its span in a tile, for cutting it at the job's `extent` */
    struct arb_place target;
    const struct arb_place *sources;
    void *cell[2]; /* a slot's two flags; a request; or a stamp's readings, and their count */
};

/* A tape is replayed `passes` times, each `stride` bytes further into input and output. */
struct arb_tape {
    const struct arb_instruction *instructions;
    size_t length, passes, stride;
    uint64_t epoch; /* passes finished */
};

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
    const arb_kernel *kernels;
    int32_t op, ranks;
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
