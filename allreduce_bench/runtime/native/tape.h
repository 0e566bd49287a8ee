/* What a tape is made of: instructions, the places that they name, and the kernels that they run.
 * instructions.py mirrors these structures field for field. */
#ifndef ARB_TAPE_H
#define ARB_TAPE_H

#include <stddef.h>
#include <stdint.h>

enum arb_type { F32, F64, F16, BF16, I32, I64, I8, U8, ARB_TYPES };
/* SHARE is a / ranks; SHARE_SUM, which only floats have, is that plus b. */
enum arb_op { SUM, PROD, MIN, MAX, SHARE, SHARE_SUM, ARB_OPS };
enum arb_kind {
    SEND, RECEIVE, TEST, PUT, AWAIT, LEND, READ, FOLD, STREAM, REDUCE, GATHER, BARRIER, HOOK, STAMP
};
enum arb_base { FIXED, OUTPUT, INPUT, ARB_BASES };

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

/* How the folds of one job combine their sources. */
struct arb_arithmetic {
    const arb_kernel *kernels;
    int32_t op, ranks;
};

#endif
