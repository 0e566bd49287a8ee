/* A communicator's queue of calls. C and C++ can both include this, and Python reads it.
 *
 * Calls run one at a time, in the order of their submission. The thread that runs the first one
 * "has the turn". Whoever waits for a call takes the turn if it is free, so a blocking call stays on
 * its caller's thread. Otherwise the communicator's own thread, the "server", takes it.
 *
 * Python can be interrupted between any two bytecodes, so it holds none of this state. A waiter
 * gives the turn back before it returns to handle signals: a signal ends a wait, never a call. */
#ifndef ARB_QUEUE_H
#define ARB_QUEUE_H

#include <stddef.h>
#include <stdint.h>

#include "status.h"

#ifdef __cplusplus
extern "C" {
#endif

struct arb_control;
struct arb_job;
struct arb_queue;

/* What a rank called. Calls match only if every byte is equal, so unused bytes are 0. */
struct arb_description {
    char collective[16], type[16], op[16];
    int64_t count;   /* elements in the whole vector, or -1 where ranks may differ */
    uint64_t detail; /* a hash of anything else that must be equal, such as a list's lengths */
    int32_t root;    /* -1 if the collective has none */
    int32_t itemsize;
};

/* Which plans can run a call. */
struct arb_plan_kind {
    int32_t collective, type, op; /* indices into COLLECTIVES, ITEMSIZE and OPS */
    int32_t root;                 /* 0 if the collective has none */
    int32_t is_uneven;            /* the call's `blocks` give each block its own place and length */
};

/* One block of an uneven all-to-all. */
struct arb_block {
    uintptr_t address;
    size_t bytes;
};

/* An all-to-all whose blocks may be uneven enters the queue twice. In its first stage the ranks agree
 * on the longest block, and in the second they move the data. The two stages count as one call. */
enum arb_stage { ARB_ONLY_STAGE, ARB_FIRST_STAGE, ARB_SECOND_STAGE };

struct arb_call {
    struct arb_queue *queue;
    struct arb_description description;
    void *input, *output;
    struct arb_job *job; /* if null, the queue looks for a plan of this `kind` that serves `block` */
    struct arb_plan_kind kind;
    int32_t plan_number; /* by which Python knows the plan's name */
    size_t block;        /* bytes; with 0, the ranks only meet */
    /* If `kind.is_uneven` is set, these are the block to send to each rank, and then the block to receive
     * from each rank. `block` is then the length of the longest block on any rank, and `input` and `output`
     * are not used. */
    const struct arb_block *blocks;
    int32_t stage;        /* an arb_stage; a second stage must be given the `number` of its first stage */
    int64_t agreed_count; /* for a second stage's tally: the elements in the call, or -1 if blocks are uneven */
    uint64_t sent_bytes;  /* for a second stage's tally: the length of this rank's input */
    double timeout;      /* replaces the group's, unless it is 0 */
    int32_t is_new;      /* the ranks compare this call themselves, and survive a mismatch */
    int32_t on_caller;   /* whatever needs Python is done by the caller, and not by the server */
    int32_t on_server;   /* `after` can block, so only the server may run the call */
    /* These may be null. The first two run during the turn, and `after` only if the job succeeded.
     * `ended` runs last in any case, and the queue does not touch the call again. */
    int (*before)(struct arb_call *);
    void (*after)(struct arb_call *);
    void (*ended)(struct arb_call *);

    /* The queue sets the rest. */
    struct arb_call *next;
    uint64_t number, hash, stamp; /* `hash` is of the description, which must never change */
    double began;
    int32_t is_started, is_abandoned;
    int32_t job_status; /* what the job last returned */
    int32_t outcome;    /* ARB_PAUSED until the call has ended */
};

/* What a call that has waited for long is waiting in. */
struct arb_stall {
    struct arb_description description;
    uint64_t number;
    int32_t is_new, awaited; /* the latter is a peer, or -1 */
};

/* The calls of one description so far. */
struct arb_tally {
    struct arb_description description;
    uint64_t calls;
    uint64_t sent_bytes; /* the sum of the calls' `sent_bytes` */
    double seconds;
    int32_t plan_number;
};

struct arb_queue *arb_new_queue(int keeps_tallies);
void arb_retain(struct arb_queue *queue);
void arb_release(struct arb_queue *queue);
int arb_is_forked(const struct arb_queue *queue);

/* Adds a call. Unless the caller `will_wait` at once, the server runs it within 2 ms. The call and
 * its memory must live until it has ended, which it does only if this returns ARB_OK. */
int arb_submit(struct arb_call *call, int will_wait);
/* Returns the call's outcome, or ARB_PAUSED after about 50 ms. It returns ARB_NEEDS_PYTHON only for
 * calls that are `on_caller`. */
int arb_wait(struct arb_call *call);
int arb_outcome(const struct arb_call *call);
/* Submits a call to an empty queue and waits for it. Its callers must take turns, and must not
 * share the queue with callers of arb_submit. */
int arb_run(struct arb_call *call, void *input, void *output);
/* Has the server take the first call now. */
void arb_hurry(struct arb_queue *queue);
/* Waits up to 50 ms for the queue to empty: ARB_OK, ARB_PAUSED or ARB_ABANDONED. */
int arb_drain(struct arb_queue *queue);
uint64_t arb_calls_submitted(struct arb_queue *queue);
/* Numbers the next call 1 again. The queue must be empty. */
void arb_renumber(struct arb_queue *queue);

/* The server's loop. It returns a call that needs Python, or null once the group has failed. */
struct arb_call *arb_serve(struct arb_queue *queue);
/* For whoever has the turn: adds a plan for blocks of `least` to `most` bytes. */
int arb_add_plan(struct arb_queue *queue, const struct arb_plan_kind *kind, size_t least,
                 size_t most, struct arb_job *job, int32_t plan_number);
/* For whoever has the turn: starts the call's job, and returns the job's status. */
int arb_start_call(struct arb_call *call);
/* For whoever has the turn: ends the call with ARB_OK, ARB_REFUSED or ARB_FAILED. */
void arb_finish(struct arb_call *call, int outcome);

/* Fails the group for good, and aborts the waits that obey `control`. The first reason stays. */
void arb_fail(struct arb_queue *queue, struct arb_control *control, const char *reason);
const char *arb_failure(struct arb_queue *queue); /* null while the group works */
/* Returns ARB_OK every 50 ms while one call stays first in the queue, or else ARB_FAILED. */
int arb_watch(struct arb_queue *queue, struct arb_stall *stall);
/* Copies up to `room` tallies, and returns how many there are. */
size_t arb_tallies(struct arb_queue *queue, struct arb_tally *into, size_t room);

#ifdef __cplusplus
}
#endif
#endif
