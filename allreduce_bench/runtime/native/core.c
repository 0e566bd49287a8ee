/* The tape interpreter.
 *
 * A message in shared memory has two slots, which successive passes over the tape use in turn. So the write
 * of pass e+2 must come after all reads of pass e. Mostly that costs nothing: a sender that has finished
 * pass e+1 holds a value from its reader's pass e+1, so the reader has finished pass e. That chain is made
 * of release stores and acquire loads, so under C11 the write happens after the reads.
 *
 * A sender may hear nothing from a reader, as the root of a broadcast does. That reader ends each pass with
 * ACKNOWLEDGE, which publishes how many passes it has finished. The sender ends each pass with AWAIT_READER,
 * which waits until the reader has finished with the slots that the next pass will write. If such a sender's
 * messages are short, each has more than two slots, so that the sender can run further ahead. The tape then
 * has one version for each pair of slots.
 *
 * A slot's flag holds the call's stamp plus the pass. So a rank never takes data from a call that differs
 * from its own. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "core.h"

#include <string.h>

#include "float_mode.h"
#include "fold.h"
#include "library_calls.h"
#include "waiting.h"

enum { ALWAYS_COPIED = 1024 }; /* bytes in a message that MPI copies as it is sent */

/* The tag of a message in the job's call. Transport.tag computes the same. */
static inline int tag_of(const struct arb_job *job, const struct arb_instruction *in)
{
    const uint32_t sum = (uint32_t)(job->stamp >> 33) + (uint32_t)in->tag;
    return ARB_FIRST_TAG + (int)(sum % (uint32_t)job->control->tags);
}

/* A failed rank cannot withdraw a long send, and its program may since have reused the memory that
 * MPI reads it from. But the rank announced its failure before its program went on. */
static inline int check_for_failure(const struct arb_job *job)
{
    int64_t ignored[16];
    int found = 0, status = ARB_OK;
    for (int look = 0; look < 2 && !status; look++) /* Open MPI's first only fetches what has come */
        status = job->wire.iprobe(job->control->any_peer, ARB_FAILURE_TAG, job->wire.comm, &found, ignored);
    return status ? status : found ? ARB_PEER_FAILED : ARB_OK;
}

static inline int complete(struct arb_job *job, const struct arb_instruction *in)
{
    struct wait wait = begin_wait(job);
    int64_t ignored[16]; /* larger than any library's MPI_Status */
    int done = 0, status = ARB_OK;
    while (!status && !(status = job->wire.test(in->cell[0], &done, ignored)) && !done)
        status = idle(job, &wait, NULL, 0);
    if (!status && in->bytes > ALWAYS_COPIED && job->control->hears_of_failures)
        return check_for_failure(job);
    return status;
}

/* MPI moves messages only while it is called, and the awaited peer may be waiting for them. Even
 * with none pending it may owe the end of a completed send, or one of the program's own. */
static inline int keep_mpi_moving(const struct arb_job *job, int peer, const struct wait *wait)
{
    const struct arb_wire *wire = &job->wire;
    int64_t ignored[16];
    int found, finalized;
    if (job->pending)
        return wire->iprobe(peer, ARB_UNUSED_TAG, wire->comm, &found, ignored);
    if (wait->is_long && wire->iprobe && !wire->finalized(&finalized) && !finalized)
        wire->iprobe(peer, ARB_UNUSED_TAG, wire->comm, &found, ignored);
    return ARB_OK;
}

/* Returns what arb_tcp_move does. After an error, the job awaits the peer that is to blame. */
static inline int move_sockets(struct arb_job *job)
{
    const int result = arb_tcp_move(job->sockets);
    if (result < 0)
        job->awaited = job->sockets->broken_peer;
    return result;
}

static inline int start_on_socket(struct arb_job *job, const struct arb_instruction *in, char *memory, size_t bytes)
{
    struct arb_message *message = in->cell[0];
    message->header = (struct arb_header){job->stamp, (uint32_t)in->tag, (uint32_t)bytes};
    message->memory = memory;
    const int status = arb_tcp_start(job->sockets, in->peer, in->kind == TCP_SEND, message);
    if (status)
        job->awaited = in->peer;
    return status;
}

/* Queued sends get a turn even if `message` is complete, so that the link stays busy. */
static inline int finish_on_socket(struct arb_job *job, const struct arb_instruction *in)
{
    const struct arb_message *message = in->cell[0];
    if (message->is_complete && !job->sockets->unsent)
        return ARB_OK;
    struct wait wait = begin_wait(job);
    int result;
    while ((result = move_sockets(job)) >= 0 && !message->is_complete) {
        if (!result && ((result = keep_mpi_moving(job, in->peer, &wait)) || (result = idle_on_sockets(job, &wait))))
            return result;
    }
    end_wait(job, &wait);
    return result < 0 ? result : ARB_OK;
}

/* Waits until `flag` holds the value `raised`. If `or_more` is set, a higher value ends the wait too. */
static inline int await(struct arb_job *job, int peer, _Atomic uint64_t *flag, uint64_t raised, int or_more)
{
    struct wait wait = begin_wait(job);
    uint64_t seen;
    while ((seen = atomic_load_explicit(flag, memory_order_acquire)) != raised && !(or_more && seen > raised)) {
        const int result = has_busy_sockets(job) ? move_sockets(job) : 0;
        if (result > 0)
            continue;
        int status = result ? result : keep_mpi_moving(job, peer, &wait);
        if (status || (status = idle(job, &wait, flag, seen)))
            return status;
    }
    end_wait(job, &wait);
    return ARB_OK;
}

/* Waits until the reader `in->peer` has finished pass `epoch` minus `in->count`. The reader's count of its
 * finished passes lies in the cache of another core. So the last value seen there is kept, and the count is
 * read again only when that value is too low. */
static inline int await_reader(struct arb_job *job, const struct arb_instruction *in, uint64_t epoch)
{
    _Atomic uint64_t *finished = in->cell[0];
    uint64_t *seen = in->cell[1];
    if (*seen + (uint64_t)in->count >= epoch)
        return ARB_OK;
    const int status = await(job, in->peer, finished, epoch - (uint64_t)in->count, 1);
    *seen = atomic_load_explicit(finished, memory_order_acquire);
    return status;
}

static inline int pass(struct arb_job *job, struct arb_tape *tape)
{
    const struct arb_wire *wire = &job->wire;
    const uint64_t epoch = tape->epoch + 1, raised = job->stamp + epoch;
    const unsigned parity = epoch & 1;
    const int overlap = overlaps(tape);
    const struct arb_instruction *version = tape->instructions + (epoch / 2 & tape->last_version) * tape->length;
    for (size_t i = job->next; i < tape->length; i++) {
        const struct arb_instruction *in = &version[i];
        char *target = locate(&in->target, job, parity);
        const size_t bytes = overlap && job->pass && !i ? 0 : length(in, job->left);
        int status = ARB_OK;
        switch (in->kind) {
        case SEND:
        case RECEIVE:
            status = (in->kind == SEND ? wire->isend : wire->irecv)(
                target, (int)bytes, wire->byte, in->peer, tag_of(job, in), wire->comm, in->cell[0]);
            job->pending++;
            break;
        case TCP_SEND:
        case TCP_RECEIVE:
            status = start_on_socket(job, in, target, bytes);
            break;
        case TEST:
        case TCP_FINISH:
        case AWAIT:
        case AWAIT_READER:
            atomic_store_explicit(&job->awaited, in->peer, memory_order_relaxed);
            if (in->kind == AWAIT)
                status = await(job, in->peer, in->cell[parity], raised, 0);
            else if (in->kind == AWAIT_READER)
                status = await_reader(job, in, epoch);
            else
                status = in->kind == TEST ? complete(job, in) : finish_on_socket(job, in);
            if (!status) {
                atomic_store_explicit(&job->awaited, -1, memory_order_relaxed);
                job->pending -= in->kind == TEST;
                job->waiting_since = 0;
            }
            break;
        case PUT:
            if (bytes)
                memcpy(target, locate(in->sources, job, parity), bytes);
            raise_flag(job, in->cell[parity], raised);
            break;
        case ACKNOWLEDGE:
            raise_flag(job, in->cell[0], epoch);
            break;
        case FOLD:
            if (overlap && i + 1 == tape->length && job->pass + 1 < tape->passes)
                fold_and_fill(job, tape, target, bytes, parity);
            else
                fold(job, in, target, bytes, parity);
            break;
        case STREAM:
            stream(job, in, target, bytes, parity);
            break;
        case CALL_ALLREDUCE:
        case CALL_ALLGATHER:
        case CALL_ALLTOALLV:
        case CALL_BCAST:
        case CALL_REDUCE:
        case CALL_SENDRECV:
            status = call_library(wire, in, locate(in->sources, job, parity), target);
            break;
        case CALL_BARRIER:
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

static inline int replay(struct arb_job *job)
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

/* A program may have its threads flush subnormal floats to zero. Ranks that differ in that, or in
 * the thread that runs a call, must still get the same bits. So the folds run without flushing. */
static inline int proceed(struct arb_job *job)
{
    const float_mode mode = get_float_mode();
    job->next_pause = 0;
    if (mode & FLUSHING)
        set_float_mode(mode & ~FLUSHING);
    const int status = replay(job);
    if (mode & FLUSHING)
        set_float_mode(mode);
    return status;
}

int arb_start_job(struct arb_job *job, void *output)
{
    job->tape = job->pass = job->next = 0;
    job->left = job->extent ? (int64_t)job->extent : INT64_MAX / 2;
    job->base[OUTPUT] = (uintptr_t)output, job->base[INPUT] = (uintptr_t)job->input;
    return proceed(job);
}

int arb_resume_job(struct arb_job *job)
{
    if (job->hook >= 0)
        atomic_store_explicit(&job->awaited, -1, memory_order_relaxed);
    return proceed(job);
}
