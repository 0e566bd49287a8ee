/* The tape interpreter and the timing loop.
 *
 * Shared slots need no acknowledgements. A pass is a whole collective of at least one element in
 * each block, so whoever has finished pass e+1 holds a value from every rank's pass e+1, and every
 * reader has therefore finished pass e. That chain is made of release stores and acquire loads, so
 * under C11 the write of pass e+2 happens after all reads of the same slot in pass e. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "core.h"

#include <sched.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>

enum { BLOCK = 4096, STREAMED = 512, PATIENT_SPINS = 1 << 14, UNUSED_TAG = 32767 };
static const double PAUSE = 0.1; /* seconds of waiting */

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
    double pause;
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
    if (patience->pause == 0)
        patience->pause = time + PAUSE;
    return time > job->deadline ? ARB_TIMED_OUT : time > patience->pause ? ARB_PAUSED : ARB_OK;
}

static inline char *locate(const struct arb_place *place, const uintptr_t *base, unsigned parity)
{
    return (char *)(place->at[parity] + base[place->base]);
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

static inline void fold(const struct arb_job *job, const struct arb_instruction *in, char *target,
                        const uintptr_t *base, unsigned parity)
{
    const char *first = locate(&in->sources[0], base, parity);
    if (in->count == 1) {
        memcpy(target, first, in->bytes);
    } else if (in->count == 2) {
        job->kernel(target, first, locate(&in->sources[1], base, parity), in->bytes);
    } else {
        /* The target may be any of the sources, so partial results stay in a block on the stack. */
        _Alignas(64) char partial[BLOCK];
        for (size_t at = 0; at < in->bytes; at += BLOCK) {
            size_t bytes = in->bytes - at < BLOCK ? in->bytes - at : BLOCK;
            for (int i = 1; i < in->count; i++)
                job->kernel(i + 1 == in->count ? target + at : partial,
                            i == 1 ? first + at : partial,
                            locate(&in->sources[i], base, parity) + at, bytes);
        }
    }
}

/* A fold into memory that is too large for the caches, and that the call never reads. */
static inline void stream(const struct arb_job *job, const struct arb_instruction *in, char *target,
                          const uintptr_t *base, unsigned parity)
{
    _Alignas(64) char partial[STREAMED];
    for (size_t at = 0; at < in->bytes; at += STREAMED) {
        const size_t bytes = in->bytes - at < STREAMED ? in->bytes - at : STREAMED;
        const char *sum = locate(&in->sources[0], base, parity) + at;
        for (int i = 1; i < in->count; i++, sum = partial)
            job->kernel(partial, sum, locate(&in->sources[i], base, parity) + at, bytes);
        arb_stream(target + at, sum, bytes);
    }
    arb_streamed();
}

static inline int complete(struct arb_job *job, void *request)
{
    struct patience patience = {PATIENT_SPINS - 1024, 0};
    int64_t ignored[16]; /* larger than any library's MPI_Status */
    for (int done = 0;;) {
        int status = job->wire.test(request, &done, ignored);
        if (status || done || (status = idle(job, &patience)))
            return status;
    }
}

/* MPI moves messages only while it is called, and the awaited peer may be waiting for them. */
static inline int await(struct arb_job *job, int peer, _Atomic uint64_t *flag, uint64_t epoch)
{
    struct patience patience = {job->pending ? PATIENT_SPINS - 1024 : 0, 0};
    int64_t ignored[16];
    int status = ARB_OK, found;
    while (!status && atomic_load_explicit(flag, memory_order_acquire) < epoch) {
        if (job->pending)
            status = job->wire.iprobe(peer, UNUSED_TAG, job->wire.comm, &found, ignored);
        if (!status)
            status = idle(job, &patience);
    }
    return status;
}

static inline int pass(struct arb_job *job, struct arb_tape *tape)
{
    const uintptr_t *base = job->base;
    const struct arb_wire *wire = &job->wire;
    const uint64_t epoch = tape->epoch + 1;
    const unsigned parity = epoch & 1;
    for (size_t i = job->next; i < tape->length; i++) {
        const struct arb_instruction *in = &tape->instructions[i];
        char *target = locate(&in->target, base, parity);
        int status = ARB_OK;
        switch (in->kind) {
        case SEND:
        case RECEIVE:
            status = (in->kind == SEND ? wire->isend : wire->irecv)(
                target, (int)in->bytes, wire->byte, in->peer, in->tag, wire->comm, in->cell[0]);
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
                *(char **)target = locate(in->sources, base, parity);
            else if (in->bytes)
                memcpy(target, locate(in->sources, base, parity), in->bytes);
            atomic_store_explicit((_Atomic uint64_t *)in->cell[parity], epoch,
                                  memory_order_release);
            break;
        case READ: { /* from the address that was lent, plus an offset; tag is the lender */
            const uintptr_t lent = *(uintptr_t *)locate(in->sources, base, parity);
            status = arb_read(in->tag, target, lent + in->sources[1].at[0], in->bytes);
            break;
        }
        case FOLD:
            fold(job, in, target, base, parity);
            break;
        case STREAM:
            stream(job, in, target, base, parity);
            break;
        case DIVIDE:
            arb_divide(job->type, target, in->bytes, job->ranks);
            break;
        case REDUCE:
            status = wire->reduce(locate(in->sources, base, parity), target, in->count, wire->type,
                                  wire->op, wire->comm);
            break;
        case GATHER:
            status = wire->gather(locate(in->sources, base, parity), in->count, wire->type, target,
                                  in->count, wire->type, wire->comm);
            break;
        case BARRIER:
            status = wire->barrier(wire->comm);
            break;
        case HOOK:
            atomic_store_explicit(&job->awaited, in->peer, memory_order_relaxed);
            job->hook = in->count, job->memory = target, job->next = i + 1;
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
        for (; job->pass < tape->passes; job->pass++) {
            int status = pass(job, tape);
            if (status)
                return status;
            job->base[OUTPUT] += tape->stride, job->base[INPUT] += tape->stride;
        }
    }
    return ARB_OK;
}

int arb_call(struct arb_job *job, void *output)
{
    job->tape = job->pass = job->next = 0;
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
    }
    return ARB_OK;
}
