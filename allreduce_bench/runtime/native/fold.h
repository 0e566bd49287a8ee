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

static void copy(void *out, const void *a, const void *b, size_t bytes, int64_t number,
                 const struct arb_recipe *recipe)
{
    (void)b, (void)number, (void)recipe;
    if (out != a)
        memcpy(out, a, bytes);
}

/* Whether a fold has one or two sources and nothing wide, so that kernel_of() gives its kernel. */
static inline int is_simple(const struct arb_instruction *in)
{
    return in->count <= 2 && !(in->recipe && in->recipe->has_wide);
}

static inline arb_kernel kernel_of(const struct arb_job *job, const struct arb_instruction *in)
{
    if (in->count == 1)
        return in->divided ? job->arithmetic.kernels[SHARE] : copy;
    return job->arithmetic.kernels[in->recipe && in->recipe->averages ? MEAN : job->arithmetic.op];
}

/* The kernel that reduces all sources of a fold at once, or NULL if its type needs none. */
static inline arb_kernel many_kernel_of(const struct arb_job *job, const struct arb_instruction *in)
{
    const arb_kernel *kernels = job->arithmetic.kernels;
    if (in->recipe && in->recipe->averages)
        return kernels[MANY_MEAN];
    if (job->arithmetic.op == SUM)
        return kernels[MANY_SUM];
    return job->arithmetic.op == PROD ? kernels[MANY_PROD] : NULL;
}

/* Reduces two values at a time, in blocks that stay in the cache. `out` may be one of the sources,
 * so partial results go elsewhere. */
static void reduce_in_pairs(arb_kernel kernel, char *out, const char *const *sources, int count,
                            const struct arb_term *terms, size_t all)
{
    _Alignas(64) char partial[ARB_DEEPEST][BLOCK];
    const char *stack[ARB_DEEPEST];
    for (size_t at = 0; at < all; at += BLOCK) {
        const size_t bytes = least(BLOCK, all - at);
        for (int i = 0, depth = 0; i < count; i++) {
            stack[depth++] = sources[i] + at;
            for (int joins = terms[i].joins; joins; joins--, depth--) {
                const int is_last = i + 1 == count && joins == 1;
                char *result = is_last ? out + at : partial[depth - 2];
                kernel(result, stack[depth - 2], stack[depth - 1], bytes, 0, NULL);
                stack[depth - 2] = result;
            }
        }
    }
}

/* Does what reduce() does, for a fold that is not simple. */
__attribute__((noinline)) static void reduce_many(const struct arb_job *job,
                                                  const struct arb_instruction *in, char *out,
                                                  size_t at, size_t bytes, unsigned parity)
{
    struct arb_term in_turn[in->recipe ? 1 : in->count];
    const struct arb_recipe plain = {.terms = in_turn}, *recipe = in->recipe ? in->recipe : &plain;
    const struct arb_term *terms = recipe->terms;
    const char *sources[in->count];
    for (int i = 0; i < in->count; i++) {
        if (!in->recipe)
            in_turn[i] = (struct arb_term){.joins = i > 0};
        sources[i] = locate(&in->sources[i], job, parity) + (terms[i].is_wide ? 2 * at : at);
    }
    const arb_kernel many = many_kernel_of(job, in);
    if (many)
        many(out, sources, NULL, bytes, in->count, recipe);
    else
        reduce_in_pairs(job->arithmetic.kernels[job->arithmetic.op], out, sources, in->count, terms,
                        bytes);
}

/* Reduces `bytes` of a fold's sources, from `at` on, into `out`. */
static inline void reduce(const struct arb_job *job, const struct arb_instruction *in, char *out,
                          size_t at, size_t bytes, unsigned parity)
{
    if (!is_simple(in)) {
        reduce_many(job, in, out, at, bytes, parity);
        return;
    }
    const char *a = locate(&in->sources[0], job, parity) + at;
    const char *b = locate(&in->sources[in->count - 1], job, parity) + at;
    kernel_of(job, in)(out, a, b, bytes, job->arithmetic.ranks, in->recipe);
}

static inline void fold(const struct arb_job *job, const struct arb_instruction *in, char *target,
                        size_t bytes, unsigned parity)
{
    if (bytes)
        reduce(job, in, target, 0, bytes, parity);
}

/* Runs a fold whose writes bypass the caches. This suits a target that is too large for the caches,
 * and that the call never reads. */
static inline void stream(const struct arb_job *job, const struct arb_instruction *in, char *target,
                          size_t all, unsigned parity)
{
    const arb_kernel write = job->arithmetic.kernels[UNCACHED_COPY];
    if (in->count == 1 && !in->divided) {
        const char *source = locate(in->sources, job, parity);
        if (source != target)
            write(target, source, NULL, all, 0, NULL);
    } else {
        _Alignas(64) char partial[STREAMED];
        for (size_t at = 0; at < all; at += STREAMED) {
            const size_t bytes = least(STREAMED, all - at);
            reduce(job, in, partial, at, bytes, parity);
            write(target + at, partial, NULL, bytes, 0, NULL);
        }
    }
    arb_streamed();
}

/* How many bytes this instruction covers when only `left` bytes of the data remain. */
static inline size_t length(const struct arb_instruction *in, int64_t left)
{
    return left > in->start ? least(in->bytes, left - in->start) : 0;
}

/* Whether the last fold of one pass can be interleaved with the first copy of the next.
 *
 * That needs a tape that begins by filling a slot from the caller's memory, and ends with a fold of two
 * sources. A fold of one source is a plain copy, which is faster in one piece. If two ranks swap slots on
 * every pass, a slot is filled where the fold has just read, so the filling must not run ahead of the fold's
 * reading. */
static inline int overlaps(const struct arb_tape *tape)
{
    if (tape->passes < 2 || tape->length < 2)
        return 0;
    const struct arb_instruction *first = tape->instructions, *last = first + tape->length - 1;
    const uintptr_t *slot = first->target.at;
    int may = (first->kind == PUT || first->kind == FOLD) && first->count == 1 &&
              first->sources->base != FIXED && slot[0] != slot[1] && last->kind == FOLD &&
              last->count == 2 && is_simple(last);
    for (int i = 0; may && i < last->count; i++)
        may = slot[1] <= last->sources[i].at[0] || slot[1] >= last->sources[i].at[0] + last->bytes;
    return may;
}

/* Runs this pass's last fold and the next pass's first copy in short alternating turns, so that the
 * core fetches from its peer and from main memory at once. The slot is free by now, since all of this
 * pass's messages have come.
 *
 * Some processors do not prefetch for such short turns, so the first loop prefetches explicitly.
 * Prefetching costs time when the data fits the caches, and so would a branch inside the loop.
 * That is why there are two loops. */
static void fold_and_fill(const struct arb_job *job, const struct arb_tape *tape, char *out,
                          size_t bytes, unsigned parity)
{
    const struct arb_instruction *first = tape->instructions, *last = first + tape->length - 1;
    /* `volatile` stops the compiler from inlining the copy, which is slow for so few bytes. */
    const volatile arb_kernel combine = kernel_of(job, last), fill = kernel_of(job, first);
    const struct arb_recipe *recipe = last->recipe;
    const int ranks = job->arithmetic.ranks;
    const char *a = locate(&last->sources[0], job, parity);
    const char *b = locate(&last->sources[1], job, parity);
    const char *next = locate(first->sources, job, parity) + tape->stride;
    char *slot = locate(&first->target, job, !parity);
    const size_t filled = length(first, job->left - (int64_t)tape->stride);
    size_t at = 0;
    if ((job->extent ? job->extent : tape->passes * tape->stride) > CACHED)
        for (; at + TURN <= least(bytes, filled); at += TURN) {
            combine(out + at, a + at, b + at, TURN, ranks, recipe);
            for (size_t line = 0; line < TURN; line += LINE)
                __builtin_prefetch((const void *)((uintptr_t)next + at + AHEAD + line));
            fill(slot + at, next + at, next + at, TURN, ranks, NULL);
        }
    for (; at + TURN <= least(bytes, filled); at += TURN) {
        combine(out + at, a + at, b + at, TURN, ranks, recipe);
        fill(slot + at, next + at, next + at, TURN, ranks, NULL);
    }
    combine(out + at, a + at, b + at, bytes - at, ranks, recipe);
    fill(slot + at, next + at, next + at, filled - at, ranks, NULL);
}

#endif
