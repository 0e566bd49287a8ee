/* A caller, the server and the watcher share a queue, so that the sanitizers see every hand-over of
 * the turn. Each call appends its number to a log without a lock, and the log must be in order. */
#define _GNU_SOURCE
#include "core.h"
#include "queue.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLS = 3000 };

static struct arb_control control = {.timeout = 60};
static struct arb_job job = {.control = &control, .awaited = -1}; /* with no tapes, it ends at once */
static struct arb_call calls[CALLS];
static uint64_t last_run;
static int is_out_of_order;

static void log_call(struct arb_call *call)
{
    is_out_of_order |= call->number != ++last_run;
}

/* Does Python's part: it plans a call of a new size. */
static void *serve(void *queue)
{
    for (struct arb_call *call; (call = arb_serve(queue));) {
        arb_add_plan(queue, &call->kind, call->block, call->block, &job, 1);
        arb_finish(call, arb_start_call(call));
    }
    return NULL;
}

static void *watch(void *queue)
{
    struct arb_stall stall;
    while (arb_watch(queue, &stall) == ARB_OK)
        ;
    return NULL;
}

int main(void)
{
    struct arb_queue *queue = arb_new_queue(1);
    pthread_t server, watcher;
    pthread_create(&server, NULL, serve, queue);
    pthread_create(&watcher, NULL, watch, queue);
    srand(1);
    for (struct arb_call *call = calls; call < calls + CALLS; call++) {
        const int how = rand() % 8, will_wait = how < 3;
        *call = (struct arb_call){
            .queue = queue, .block = 1 + rand() % 200, .after = log_call, .on_server = rand() % 8 == 0};
        call->description.count = (int64_t)call->block;
        arb_submit(call, will_wait);
        while (will_wait && arb_wait(call) == ARB_PAUSED)
            ;
        if (how == 3)
            arb_hurry(queue);
        while (how == 4 && rand() % 8 == 0 && arb_outcome(call) == ARB_PAUSED)
            usleep(500); /* nobody waits, and yet the server takes it */
    }
    while (arb_drain(queue) != ARB_OK)
        ;
    static struct arb_tally tallies[200];
    uint64_t tallied = 0;
    for (size_t i = arb_tallies(queue, tallies, 200); i--;)
        tallied += tallies[i].calls;
    arb_fail(queue, &control, "closed");
    pthread_join(server, NULL);
    pthread_join(watcher, NULL);
    const int is_refused = arb_submit(calls, 1) == ARB_FAILED;
    arb_release(queue);
    printf("%d calls ran, %d were tallied, %s, %s\n", (int)last_run, (int)tallied,
           is_out_of_order ? "out of order" : "in order", is_refused ? "then none" : "and then more");
    return 0;
}
