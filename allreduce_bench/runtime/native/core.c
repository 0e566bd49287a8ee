/* The tape interpreter and the timing loop.
 *
 * Shared slots need no acknowledgements. A pass is a whole collective of at least one element in
 * each block, so whoever has finished pass e+1 holds a value from every rank's pass e+1, and every
 * reader has therefore finished pass e. That chain is made of release stores and acquire loads, so
 * under C11 the write of pass e+2 happens after all reads of the same slot in pass e. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "core.h"
#include "fold.h"

#include <sched.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>

enum { PATIENT_SPINS = 1 << 14, UNUSED_TAG = 32767 };
static const double DOZE = 0.01, PAUSE = 0.1; /* seconds of waiting */

static inline double now(void)
{
    struct timespec t;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &t); /* its CLOCK_MONOTONIC ticks in microseconds */
#else
    clock_gettime(CLOCK_MONOTONIC, &t);
#endif
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

struct patience {
    unsigned spins;
    double began;
    int dozes;
};

/* One turn of a wait. The clock and the abort flag stay off the path of a short one. */
static inline int idle(struct arb_job *job, struct patience *patience)
{
    if (patience->spins < PATIENT_SPINS && !job->oversubscribed) {
        patience->spins++;
#if defined(__aarch64__)
        __asm__ volatile("yield");
#elif defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        return ARB_OK;
    }
    sched_yield();
    if (atomic_load_explicit(job->abort, memory_order_relaxed))
        return ARB_ABORTED;
    const double time = now();
    if (job->deadline == 0)
        job->deadline = time + job->timeout;
    if (patience->began == 0)
        patience->began = time;
    /* A long wait sleeps for a small part of its length, unless MPI needs its polling. */
    const double waited = time - (job->deadline - job->timeout);
    patience->dozes = waited > DOZE && !job->pending;
    if (patience->dozes)
        nanosleep(&(struct timespec){0, (long)least((size_t)(waited * 1e9 / 64), 1000000)}, NULL);
    return time > job->deadline ? ARB_TIMED_OUT : time > patience->began + PAUSE ? ARB_PAUSED : ARB_OK;
}

int arb_read(int pid, void *to, uintptr_t from, size_t bytes)
{
#ifdef __linux__
    const struct iovec here = {to, bytes}, there = {(void *)from, bytes};
    if (process_vm_readv(pid, &here, 1, &there, 1, 0) == (ssize_t)bytes)
        return ARB_OK;
#endif
    return ARB_UNREAD;
}

static inline int complete(struct arb_job *job, void *request)
{
    struct patience patience = {.spins = PATIENT_SPINS - 1024};
    int64_t ignored[16]; /* larger than any library's MPI_Status */
    for (int done = 0;;) {
        int status = job->wire.test(request, &done, ignored);
        if (status || done || (status = idle(job, &patience)))
            return status;
    }
}

/* A flag holds the pass, which may wrap, and the sender's length. */
static inline uint64_t raised(const struct arb_job *job, uint64_t epoch)
{
    return epoch << 32 | (uint32_t)job->pitch;
}

/* MPI moves messages only while it is called, and the awaited peer may be waiting for them.
   Even with none pending it may owe the end of a completed send, or one of the program's own. */
static inline int await(struct arb_job *job, int peer, _Atomic uint64_t *flag, uint64_t epoch)
{
    struct patience patience = {.spins = job->pending ? PATIENT_SPINS - 1024 : 0};
    int64_t ignored[16];
    int status = ARB_OK, found, ended;
    while (!status) {
        const uint64_t seen = atomic_load_explicit(flag, memory_order_acquire);
        if (seen == raised(job, epoch))
            break;
        if (seen >> 32 == (uint32_t)epoch)
            return ARB_OTHER_LENGTH;
        if (job->pending)
            status = job->wire.iprobe(peer, UNUSED_TAG, job->wire.comm, &found, ignored);
        else if (patience.dozes && job->wire.iprobe && !job->wire.finalized(&ended) && !ended)
            job->wire.iprobe(peer, UNUSED_TAG, job->wire.comm, &found, ignored);
        if (!status)
            status = idle(job, &patience);
    }
    return status;
}

static inline int pass(struct arb_job *job, struct arb_tape *tape)
{
    const struct arb_wire *wire = &job->wire;
    const uint64_t epoch = tape->epoch + 1;
    const unsigned parity = epoch & 1;
    const int overlap = overlaps(tape);
    for (size_t i = job->next; i < tape->length; i++) {
        const struct arb_instruction *in = &tape->instructions[i];
        char *target = locate(&in->target, job, parity);
        const size_t bytes = overlap && job->pass && !i ? 0 : length(in, job->left);
        int status = ARB_OK;
        switch (in->kind) {
        case SEND:
        case RECEIVE:
            status = (in->kind == SEND ? wire->isend : wire->irecv)(
                target, (int)bytes, wire->byte, in->peer, in->tag, wire->comm, in->cell[0]);
            job->pending++;
            break;
        case TEST:
        case AWAIT:
            atomic_store_explicit(&job->awaited, in->peer, memory_order_relaxed);
            status = in->kind == TEST ? complete(job, in->cell[0])
                                      : await(job, in->peer, in->cell[parity], epoch);
            if (!status) {
                atomic_store_explicit(&job->awaited, -1, memory_order_relaxed);
                job->pending -= in->kind == TEST;
                job->deadline = 0;
            }
            break;
        case PUT:
        case LEND:
            if (in->kind == LEND)
                *(char **)target = locate(in->sources, job, parity);
            else if (bytes)
                memcpy(target, locate(in->sources, job, parity), bytes);
            atomic_store_explicit((_Atomic uint64_t *)in->cell[parity], raised(job, epoch),
                                  memory_order_release);
            break;
        case READ: { /* from the address that was lent, plus an offset; tag is the lender */
            const uintptr_t lent = *(uintptr_t *)locate(in->sources, job, parity);
            status = arb_read(in->tag, target, lent + in->sources[1].at[0], bytes);
            break;
        }
        case FOLD:
            if (overlap && i + 1 == tape->length && job->pass + 1 < tape->passes)
                fold_and_fill(job, tape, target, bytes, parity);
            else
                fold(job, in, target, bytes, parity);
            break;
        case STREAM:
            stream(job, in, target, bytes, parity);
            break;
        case REDUCE:
            status = wire->reduce(locate(in->sources, job, parity), target, in->count, wire->type,
                                  wire->op, wire->comm);
            break;
        case GATHER:
            status = wire->gather(locate(in->sources, job, parity), in->count, wire->type, target,
                                  in->count, wire->type, wire->comm);
            break;
        case BARRIER:
            status = wire->barrier(wire->comm);
            break;
        case STAMP: /* only in a traced call; there is room for `bytes` readings */
            ((double *)in->cell[0])[(*(size_t *)in->cell[1])++ % in->bytes] = now();
            break;
        case HOOK:
            atomic_store_explicit(&job->awaited, in->peer, memory_order_relaxed);
            job->hook = in->count, job->memory = target, job->bytes = bytes, job->next = i + 1;
            return ARB_PAUSED;
        }
        if (status) {
            job->hook = -1, job->next = i;
            return status;
        }
    }
    tape->epoch = epoch, job->next = 0;
    return ARB_OK;
}

static inline int proceed(struct arb_job *job)
{
    for (; job->tape < job->length; job->tape++, job->pass = 0) {
        struct arb_tape *tape = &job->tapes[job->tape];
        for (; job->pass < tape->passes && (job->left > 0 || !tape->stride); job->pass++) {
            int status = pass(job, tape);
            if (status)
                return status;
            job->base[OUTPUT] += tape->stride, job->base[INPUT] += tape->stride;
            job->left -= (int64_t)tape->stride;
        }
    }
    return ARB_OK;
}

int arb_call(struct arb_job *job, void *output)
{
    job->tape = job->pass = job->next = 0;
    job->left = job->extent ? (int64_t)job->extent : INT64_MAX / 2;
    job->base[OUTPUT] = (uintptr_t)output, job->base[INPUT] = (uintptr_t)job->input;
    return proceed(job);
}

int arb_resume(struct arb_job *job)
{
    if (job->hook >= 0)
        atomic_store_explicit(&job->awaited, -1, memory_order_relaxed);
    return proceed(job);
}

static inline int whole_call(struct arb_job *job, void *output)
{
    int status = arb_call(job, output);
    while (status == ARB_PAUSED)
        status = proceed(job);
    return status;
}

/* Each sample restores the input from `source` and passes `barrier`, where given, then times
 * `calls` calls. Neither job may have hooks. */
int arb_time(struct arb_job *job, void *output, struct arb_job *barrier, const void *source,
             size_t bytes, size_t samples, size_t calls, double *seconds)
{
    for (size_t sample = 0; sample < samples; sample++) {
        int64_t token = 0;
        if (source)
            memcpy(job->input, source, bytes);
        int status = barrier ? whole_call(barrier, &token) : ARB_OK;
        double began = now();
        for (size_t i = 0; i < calls && !status; i++)
            status = whole_call(job, output);
        if (status)
            return status;
        seconds[sample] = (now() - began) / (double)calls;
        job->began = began;
    }
    return ARB_OK;
}
