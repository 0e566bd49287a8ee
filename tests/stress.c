/* Threads play ranks and reduce through shared slots, back to back and at an uneven pace, so that
 * the sanitizers see every hand-over. With an argument, the two halves of each slot are one. */
#include "core.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4, TILE = 1100, TILES = 3, CALLS = 150 };

static struct {
    _Atomic uint64_t flag;
    int32_t data[TILE];
} slots[RANKS][2], trade[RANKS];
static struct arb_control control = {.timeout = 60, .oversubscribed = 1};
static int second_half = 1;

static struct arb_place slot_of(int rank)
{
    return (struct arb_place){
        {(uintptr_t)slots[rank][0].data, (uintptr_t)slots[rank][second_half].data}, 0};
}

static struct arb_place traded(int rank)
{
    return (struct arb_place){{(uintptr_t)trade[rank].data, (uintptr_t)trade[rank ^ 1].data}, 0};
}

static struct arb_instruction handover(int kind, int rank, const struct arb_place *own)
{
    return (struct arb_instruction){
        .kind = kind, .peer = rank, .bytes = sizeof slots[0][0].data, .target = slot_of(rank),
        .count = 1, .sources = own,
        .cell = {(void *)&slots[rank][0].flag, (void *)&slots[rank][1].flag}};
}

static int finish(struct arb_job *job, void *buffer)
{
    int status = arb_start_job(job, buffer);
    while (status == ARB_PAUSED)
        status = arb_resume_job(job);
    return status;
}

static void *play(void *argument)
{
    const int me = (int)(intptr_t)argument;
    const struct arb_place own = {{0, 0}, OUTPUT};
    struct arb_place sources[RANKS];
    struct arb_instruction instructions[RANKS + 2] = {handover(PUT, me, &own)};
    for (int rank = 0; rank < RANKS; rank++) {
        instructions[1 + rank] = handover(AWAIT, rank, NULL);
        sources[rank] = rank == me ? own : slot_of(rank);
    }
    const size_t bytes = TILE * sizeof(int32_t);
    instructions[RANKS + 1] = (struct arb_instruction){
        .kind = FOLD, .count = RANKS, .bytes = bytes, .target = own, .sources = sources};
    struct arb_tape tape = {instructions, RANKS + 2, TILES, bytes, 0, 0};
    /* Before each sum, partners add up their buffers through slots that they trade on every pass. */
    const struct arb_place pair[] = {own, traded(me ^ 1)};
    struct arb_instruction exchange[] = {
        {.kind = PUT, .count = 1, .bytes = bytes, .target = traded(me), .sources = &own,
         .cell = {(void *)&trade[me].flag, (void *)&trade[me ^ 1].flag}},
        {.kind = AWAIT, .cell = {(void *)&trade[me ^ 1].flag, (void *)&trade[me].flag}},
        {.kind = FOLD, .count = 2, .bytes = bytes, .target = own, .sources = pair}};
    struct arb_tape swap = {exchange, 3, TILES, bytes, 0, 0};
    struct arb_job job = {.tapes = &tape, .length = 1, .arithmetic = {arb_kernels(I32, 64)},
                          .control = &control};

    int32_t *buffer = malloc(TILES * bytes);
    unsigned seed = (unsigned)me;
    intptr_t wrong = 0;
    for (int call = 0; call < CALLS; call++) {
        for (int i = 0; i < TILES * TILE; i++)
            buffer[i] = (me + 1) * (call + i);
        if ((seed = seed * 1103515245 + 12345) >> 30 == 0)
            sched_yield();
        job.tapes = &swap;
        wrong += finish(&job, buffer) != ARB_OK || buffer[1] != (me + (me ^ 1) + 2) * (call + 1);
        job.tapes = &tape;
        wrong += finish(&job, buffer) != ARB_OK;
        for (int i = 0; i < TILES * TILE; i++)
            wrong += buffer[i] != RANKS * (RANKS + 1) * (call + i);
    }
    free(buffer);
    return (void *)wrong;
}

int main(int count, char **arguments)
{
    (void)arguments;
    second_half = count == 1;
    pthread_t threads[RANKS];
    for (intptr_t rank = 0; rank < RANKS; rank++)
        pthread_create(&threads[rank], NULL, play, (void *)rank);
    int failed = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        void *wrong;
        pthread_join(threads[rank], &wrong);
        failed |= wrong != NULL;
    }
    puts(failed ? "wrong sums" : "all sums right");
    return failed;
}
