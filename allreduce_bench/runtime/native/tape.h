/* What a tape is made of: instructions, the places that they name, and the kernels that they run.
 * Python reads these declarations too; see headers.py. */
#ifndef ARB_TAPE_H
#define ARB_TAPE_H

#include <stddef.h>
#include <stdint.h>

enum arb_type { F32, F64, F16, BF16, I32, I64, I8, U8, ARB_TYPES };
/* The kernels of a type. SHARE divides one source by the ranks. MEAN, which only floats have, adds
 * two sources for an average. A MANY_ kernel reduces any number of sources and rounds only once;
 * a type has one only where that differs from reducing two sources at a time. UNCACHED_COPY copies
 * one source, and bypasses the caches where the processor can. */
enum arb_op { SUM, PROD, MIN, MAX, SHARE, MEAN, MANY_SUM, MANY_PROD, MANY_MEAN, UNCACHED_COPY, ARB_OPS };
enum arb_kind {
    SEND, RECEIVE, TEST,               /* through MPI */
    TCP_SEND, TCP_RECEIVE, TCP_FINISH, /* through our own sockets */
    PUT, AWAIT,                        /* through shared memory */
    ACKNOWLEDGE, AWAIT_READER,         /* so that a slot is not written before it has been read */
    /* MPI's own collectives */
    CALL_ALLREDUCE, CALL_ALLGATHER, CALL_ALLTOALLV, CALL_BCAST, CALL_REDUCE, CALL_SENDRECV, CALL_BARRIER,
    FOLD, STREAM, HOOK, STAMP
};
enum arb_base { FIXED, OUTPUT, INPUT, ARB_BASES };

/* A partial sum is "wide" if it takes twice the bytes of an element. For 16-bit floats it is then a
 * float. In an average of floats or doubles it is a pair: the sum, and the sum of values that were
 * scaled down by a power of two, which stands in where the first has overflowed. */

/* How a fold takes in one of its sources. */
struct arb_term {
    double factor[2]; /* in an average: the source's factor in the sum, and in the scaled sum */
    int32_t is_wide;
    int32_t joins; /* after this source is pushed: how often the stack's top two are reduced */
};

/* What a fold does beyond reducing its sources from left to right. */
struct arb_recipe {
    const struct arb_term *terms; /* one for each source */
    int32_t averages, target_is_wide, has_wide;
    int32_t multiplies; /* the divisors are powers of two, and `divisor` holds their reciprocals */
    double divisor[2];  /* in an average: of the sum, and of the scaled sum */
};

/* out = a op b over `bytes`; out may be a or b. `number` is the ranks, for SHARE. For a MANY_ kernel
 * it is the number of sources, `a` is the array of their addresses, and `b` is not used.
 * `bytes` counts elements that are not wide. Only MEAN and the MANY_ kernels read `recipe`. */
typedef void (*arb_kernel)(void *out, const void *a, const void *b, size_t bytes, int64_t number,
                           const struct arb_recipe *recipe);
enum { ARB_DEEPEST = 20 }; /* values on a fold's stack: enough for a tree over 2^19 sources */
/* Returns the kernels of `type`, indexed by operator. They use this processor's best instruction
 * set whose vectors have at most `widest` bytes. */
const arb_kernel *arb_kernels(int type, int widest);
/* Finishes the writes of UNCACHED_COPY. Call this before another thread or process reads them. */
void arb_streamed(void);

/* The address at[parity] from a base: a fixed one, or an offset into the caller's memory. The two addresses
 * differ only for a message in shared memory, whose passes alternate between two slots. */
struct arb_place {
    uintptr_t at[2], base, block; /* `block` times the job's `pitch` is added to the address */
};

/* One instruction of a tape. What its two cells point to depends on its kind:
 *
 * - PUT and AWAIT: the flags of the message's two slots.
 * - SEND, RECEIVE and TEST: the MPI request. The TCP_ kinds: the arb_message.
 * - ACKNOWLEDGE: this rank's count of its finished passes.
 * - AWAIT_READER: the reader's count of its finished passes, and the last value seen there.
 * - CALL_ALLTOALLV and CALL_SENDRECV: an array of ints, which library_calls.h describes.
 * - STAMP: the clock readings, and how many have been taken. */
struct arb_instruction {
    int32_t kind, peer, tag, count; /* count: of sources, elements or passes, or a hook's number */
    int32_t divided; /* whether a fold of one source divides it by the ranks */
    size_t bytes;
    int64_t start; /* the data's offset in a tile, used to cut the data at the job's `extent` */
    struct arb_place target;
    const struct arb_place *sources;
    void *cell[2]; /* see the list above */
    const struct arb_recipe *recipe; /* of a fold, or NULL */
};

/* A tape is replayed `passes` times, each `stride` bytes further into input and output. */
struct arb_tape {
    const struct arb_instruction *instructions;
    size_t length, passes, stride;
    uint64_t epoch; /* passes finished */
    /* `instructions` holds `last_version` + 1 versions of the tape, one after another. Their number is a
     * power of two. The versions differ only in their slots in shared memory. They are used in turn, each
     * for two passes. */
    uint64_t last_version;
};

/* An instruction's use of one block of the caller's memory, in a job whose blocks are uneven. */
struct arb_block_use {
    struct arb_instruction *instruction;
    struct arb_place *place; /* the instruction's target or source */
    size_t block;            /* an index into the call's `blocks` */
    size_t offset;           /* of the data, within the block's tile */
};

/* How the folds of one job combine their sources. */
struct arb_arithmetic {
    const arb_kernel *kernels;
    int32_t op, ranks;
};

#endif
