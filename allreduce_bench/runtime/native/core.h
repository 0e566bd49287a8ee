/* The native core replays tapes. It holds no algorithm and needs neither Python's nor MPI's headers.
 * Python reads these declarations too; see headers.py. */
#ifndef ARB_CORE_H
#define ARB_CORE_H

#include <stdatomic.h>

#include "status.h"
#include "tape.h"
#include "tcp.h"

/* Tags below this one belong to the transports themselves. transports/base.py lists them. */
enum { ARB_UNUSED_TAG = 0, ARB_FAILURE_TAG = 1, ARB_FIRST_TAG = 16 };

/* MPI's handles are ints in some libraries and pointers in others. They travel in integer registers
 * or in little-endian stack slots of 8 bytes, where either width is read correctly. */
typedef intptr_t arb_handle;
typedef int (*arb_start)(void *, int, arb_handle, int, int, arb_handle, void *);

/* MPI's functions and handles. All are null for a transport that only Python can drive. */
struct arb_wire {
    arb_start isend, irecv;
    int (*test)(void *, int *, void *);
    int (*iprobe)(int, int, arb_handle, int *, void *);
    int (*barrier)(arb_handle);
    int (*finalized)(int *);
    void (*collective)(void); /* the MPI collective to call; library_calls.h has the signatures */
    arb_handle comm, byte, type, op;
};

enum { ARB_LEFT = -1 };

struct arb_seat {
    _Atomic int32_t core;   /* 1 + the core on which the rank last waited, or ARB_LEFT */
    int32_t peer;           /* the number by which instructions name the rank */
    _Atomic double idle_at; /* when it last gave that core up, or 0 if it is not waiting */
};

/* Shared memory in which the ranks of one host tell each other how they are waiting. */
struct arb_board {
    _Atomic uint32_t sleepers; /* how many ranks sleep until a flag is raised */
    char apart[124];           /* keeps `sleepers` in cache lines of its own */
    struct arb_seat seats[];   /* one for each rank */
};

/* What all waits of one transport obey. Any thread may change the first two fields. */
struct arb_control {
    _Atomic double timeout; /* seconds that one wait may last */
    _Atomic int32_t aborted;
    int32_t oversubscribed;     /* ranks outnumbered cores at start-up, so waits never spin */
    int32_t tags;               /* how many tags the calls may use, from ARB_FIRST_TAG on */
    int32_t hears_of_failures;  /* peers announce failures under ARB_FAILURE_TAG */
    int32_t any_peer;           /* MPI_ANY_SOURCE */
    int32_t seat, seats;        /* this rank's index in the board's `seats`, and their number */
    struct arb_board *_Atomic board; /* null without shared memory */
    /* Each peer's process id, or 0 for one on another host. If this is null, a wait does not look
     * whether its peer has left. */
    const int32_t *pids;
};

/* A bound plan: tapes that are replayed one after the other, and where that has got to. */
struct arb_job {
    struct arb_tape *tapes;
    size_t length;
    struct arb_wire wire;
    struct arb_sockets *sockets; /* null unless its messages use our own sockets */
    struct arb_arithmetic arithmetic;
    struct arb_control *control;
    uint32_t spin_shift; /* its waits spin for the longest spin, halved this many times */

    /* The call that is being made. */
    void *input;
    /* A hash of the call's number and description. Flags and tags carry it, so data from any other
     * call is never taken. */
    uint64_t stamp;
    double timeout; /* replaces the control's, unless it is 0 */
    /* Tapes can serve a shorter vector than they were made for. Its blocks then lie `pitch` bytes
     * apart, and the call covers `extent` bytes of each. Otherwise both are 0. */
    size_t pitch, extent;

    /* Where the call has got to. */
    _Atomic int64_t awaited; /* the peer being waited for, or -1 */
    size_t tape, pass, next;
    uintptr_t base[ARB_BASES];
    int64_t left;         /* bytes of the extent */
    double waiting_since; /* 0 until a wait has outlasted its spin */
    double next_pause;    /* 0 until a wait has outlasted its spin, since the job last paused */
    int32_t pending;      /* messages that the library has not completed */
    int32_t hook;         /* in a pause: the hook that Python must run, or -1 */
    void *memory;         /* the hook's memory */
    size_t bytes;         /* and the size of that memory */
    double began;         /* when the last sample of arb_time began */

    /* In a job for uneven all-to-alls, these are the instructions' uses of the caller's blocks. The queue
     * sets their addresses and lengths before each call. Other jobs have none. */
    const struct arb_block_use *block_uses;
    size_t block_use_count;
};

/* These return ARB_PAUSED at a hook, and after 50 ms if they are waiting then, so that the caller can handle
 * signals. arb_resume_job goes on from there. */
int arb_start_job(struct arb_job *job, void *output);
int arb_resume_job(struct arb_job *job);

#endif
