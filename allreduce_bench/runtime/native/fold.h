/* The instructions that reduce or copy memory. The interpreter in core.c inlines them. */
#ifndef ARB_FOLD_H
#define ARB_FOLD_H

#include <string.h>

#include "core.h"

enum { BLOCK = 4096, STREAMED = 512, TURN = 512, LINE = 64, AHEAD = 8192, CACHED = 8 << 20 }; /* bytes */

static inline size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline char *locate(const struct arb_place *place, const struct arb_job *job,
                           unsigned parity)
{
    return (char *)(place->at[parity] + job->base[place->base] + place->block * job->pitch);
}

/* Reduce `bytes` from `at` on into `out`. That may be a source, so partial results go elsewhere. */
static inline void reduce(const struct arb_job *job, const struct arb_instruction *in, char *out,
                          char *partial, size_t at, size_t bytes, unsigned parity)
{
    const char *total = locate(&in->sources[0], job, parity) + at;
    if (in->count == 1 && in->divided)
        job->arithmetic.kernels[SHARE](out, total, total, bytes, job->arithmetic.ranks);
    else if (in->count == 1 && out != total)
        memcpy(out, total, bytes);
    for (int i = 1; i < in->count; i++, total = partial) {
        const char *next = locate(&in->sources[i], job, parity) + at;
        const int turned = in->divided == i + 1, divides = turned || (i == 1 && in->divided == 1);
        job->arithmetic.kernels[divides ? SHARE_SUM : job->arithmetic.op](i + 1 == in->count ? out : partial,
                                                    turned ? next : total, turned ? total : next,
                                                    bytes, job->arithmetic.ranks);
    }
}

static inline void fold(const struct arb_job *job, const struct arb_instruction *in, char *target,
                        size_t bytes, unsigned parity)
{
    _Alignas(64) char partial[BLOCK];
    const size_t step = in->count > 2 ? BLOCK : bytes;
    for (size_t at = 0; at < bytes; at += step)
        reduce(job, in, target + at, partial, at, least(step, bytes - at), parity);
}

/* A fold into memory that is too large for the caches, and that the call never reads. */
static inline void stream(const struct arb_job *job, const struct arb_instruction *in, char *target,
                          size_t all, unsigned parity)
{
    _Alignas(64) char partial[STREAMED];
    for (size_t at = 0; at < all; at += STREAMED) {
        const size_t bytes = least(STREAMED, all - at);
        const char *result = locate(&in->sources[0], job, parity) + at;
        if (in->count > 1 || in->divided)
            reduce(job, in, partial, partial, at, bytes, parity), result = partial;
        if (result != target + at)
            arb_stream(target + at, result, bytes);
    }
    arb_streamed();
}

/* Its bytes, where `left` remain of the extent. */
static inline size_t length(const struct arb_instruction *in, int64_t left)
{
    return left > in->start ? least(in->bytes, left - in->start) : 0;
}

/* Whether a pass begins by filling a slot from the caller's memory, and ends with a fold of one
 * or two sources that the next filling would not overtake: traded slots are written where just read. */
static inline int overlaps(const struct arb_tape *tape)
{
    if (tape->passes < 2 || tape->length < 2)
        return 0;
    const struct arb_instruction *first = tape->instructions, *last = first + tape->length - 1;
    const uintptr_t *slot = first->target.at;
    int may = (first->kind == PUT || first->kind == FOLD) && first->count == 1 &&
              first->sources->base != FIXED && slot[0] != slot[1] && last->kind == FOLD &&
              last->count <= 2;
    for (int i = 0; may && i < last->count; i++)
        may = slot[1] <= last->sources[i].at[0] || slot[1] >= last->sources[i].at[0] + last->bytes;
    return may;
}

static void copy(void *out, const void *a, const void *b, size_t bytes, int64_t ranks)
{
    (void)b, (void)ranks;
    if (out != a)
        memcpy(out, a, bytes);
}

/* Of a fold of one or two sources. */
static inline arb_kernel kernel_of(const struct arb_job *job, const struct arb_instruction *in)
{
    if (in->count == 1)
        return in->divided ? job->arithmetic.kernels[SHARE] : copy;
    return job->arithmetic.kernels[in->divided ? SHARE_SUM : job->arithmetic.op];
}

/* Then the two take turns, so that a core fetches from its peer and from memory at once, which pays
 * only while the loop does nothing else. The slot is free, as all of this pass has come.
 * Some processors do not fetch ahead of such short turns. Asking them to costs time within the caches,
 * and so does a branch around the asking: hence two loops. */
static void fold_and_fill(const struct arb_job *job, const struct arb_tape *tape, char *out,
                          size_t bytes, unsigned parity)
{
    const struct arb_instruction *first = tape->instructions, *last = first + tape->length - 1;
    /* An inlined copy of so few bytes is slow. */
    const volatile arb_kernel combine = kernel_of(job, last), fill = kernel_of(job, first);
    const int turned = last->divided == 2, ranks = job->arithmetic.ranks;
    const char *a = locate(&last->sources[turned], job, parity);
    const char *b = locate(&last->sources[last->count - 1 - turned], job, parity);
    const char *next = locate(first->sources, job, parity) + tape->stride;
    char *slot = locate(&first->target, job, !parity);
    const size_t filled = length(first, job->left - (int64_t)tape->stride);
    size_t at = 0;
    if ((job->extent ? job->extent : tape->passes * tape->stride) > CACHED)
        for (; at + TURN <= least(bytes, filled); at += TURN) {
            combine(out + at, a + at, b + at, TURN, ranks);
            for (size_t line = 0; line < TURN; line += LINE)
                __builtin_prefetch((const void *)((uintptr_t)next + at + AHEAD + line));
            fill(slot + at, next + at, next + at, TURN, ranks);
        }
    for (; at + TURN <= least(bytes, filled); at += TURN) {
        combine(out + at, a + at, b + at, TURN, ranks);
        fill(slot + at, next + at, next + at, TURN, ranks);
    }
    combine(out + at, a + at, b + at, bytes - at, ranks);
    fill(slot + at, next + at, next + at, filled - at, ranks);
}

#endif
