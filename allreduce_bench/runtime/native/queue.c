/* The life of a call, from its submission to its end. queue.h describes it. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "queue.h"

#include <pthread.h>

#include "clock.h"
#include "core.h"
#include "tallies.h"

/* torch marks many calls as asynchronous and then waits for them at once. Waking the server for each
 * would cost more than the call. So while such calls keep coming, the server looks at the queue every
 * GRACE seconds, and takes a call only if it was there at the previous look too. */
static const double GRACE = 0.001, SLICE = 0.05;
enum { LOOKS_BEFORE_SLEEPING = 200, LONGEST_REASON = 2000 };

struct plan {
    struct arb_plan_kind kind;
    int32_t number;
    size_t least, most;
    struct arb_job *job;
};

struct arb_queue {
    _Atomic size_t references;
    unsigned forks; /* how many forks lay behind the process that made it */

    pthread_mutex_t lock; /* guards all fields from here to `plans` */
    pthread_cond_t for_waiters, for_server, for_watcher;
    struct arb_call *first, *last;
    uint64_t submitted;
    int turn_is_taken, has_failed, waiters;
    /* While it is not empty, the queue is hurried or its server is looking, or a caller is about to
     * wait. In a hurried queue, the server is woken whenever the turn comes free. */
    int is_hurried, server_is_looking;
    char reason[LONGEST_REASON];
    int keeps_tallies;
    struct tallies tallies;

    struct plan *plans; /* only the thread that has the turn uses these */
    size_t plan_count;
    int64_t token; /* what the ranks pass round in a call that has no data */
};

/* Forks. A child has the parent's slots and sockets but none of its threads, so it must keep out. */

static unsigned forks;

static void count_fork(void)
{
    forks++;
}

static void watch_for_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

int arb_is_forked(const struct arb_queue *queue)
{
    return queue->forks != forks;
}

/* Making and freeing. */

static void make_condition(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* Waits for `condition`, at most until the clock shows `deadline`. */
static void wait_until(struct arb_queue *queue, pthread_cond_t *condition, double deadline)
{
#ifdef __APPLE__
    const double left = deadline - now();
    const struct timespec span = {0, left > 0 ? (long)(left * 1e9) : 0};
    pthread_cond_timedwait_relative_np(condition, &queue->lock, &span);
#else
    const time_t seconds = (time_t)deadline;
    const struct timespec time = {seconds, (long)((deadline - (double)seconds) * 1e9)};
    pthread_cond_timedwait(condition, &queue->lock, &time);
#endif
}

struct arb_queue *arb_new_queue(int keeps_tallies)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    struct arb_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return NULL;
    queue->references = 1;
    queue->forks = forks;
    queue->keeps_tallies = keeps_tallies;
    pthread_mutex_init(&queue->lock, NULL);
    make_condition(&queue->for_waiters);
    make_condition(&queue->for_server);
    make_condition(&queue->for_watcher);
    return queue;
}

void arb_retain(struct arb_queue *queue)
{
    queue->references++;
}

void arb_release(struct arb_queue *queue)
{
    if (--queue->references || arb_is_forked(queue))
        return;
    pthread_cond_destroy(&queue->for_waiters);
    pthread_cond_destroy(&queue->for_server);
    pthread_cond_destroy(&queue->for_watcher);
    pthread_mutex_destroy(&queue->lock);
    free(queue->tallies.entries);
    free(queue->plans);
    free(queue);
}

/* Running a call. These functions need the turn, and must not hold the lock. */

int arb_add_plan(struct arb_queue *queue, const struct arb_plan_kind *kind, size_t least,
                 size_t most, struct arb_job *job, int32_t plan_number)
{
    struct plan *plans = realloc(queue->plans, (queue->plan_count + 1) * sizeof *plans);
    if (!plans)
        return ARB_FAILED;
    plans[queue->plan_count++] = (struct plan){*kind, plan_number, least, most, job};
    queue->plans = plans;
    return ARB_OK;
}

static const struct plan *plan_for(const struct arb_call *call)
{
    const struct arb_queue *queue = call->queue;
    for (size_t i = 0; i < queue->plan_count; i++) {
        const struct plan *plan = &queue->plans[i];
        const int serves_length = plan->least <= call->block && call->block <= plan->most;
        if (serves_length && (!call->block || !memcmp(&plan->kind, &call->kind, sizeof call->kind)))
            return plan;
    }
    return NULL;
}

/* Starts an uneven all-to-all on a job that was planned for even blocks, by pointing each instruction at the
 * call's own block. All ranks run as many passes as the longest block needs, and each instruction covers
 * only the bytes that its own block has. */
__attribute__((noinline)) static int start_on_uneven_blocks(const struct arb_call *call, struct arb_job *job)
{
    for (size_t i = 0; i < job->block_use_count; i++) {
        const struct arb_block_use *use = &job->block_uses[i];
        const struct arb_block *block = &call->blocks[use->block];
        const uintptr_t address = block->bytes ? block->address : (uintptr_t)&call->queue->token;
        use->place->at[0] = use->place->at[1] = address + use->offset;
        /* The core stops at the end of the longest block. So a shorter block's `start` is raised by the
         * bytes that the block lacks. */
        use->instruction->start = (int64_t)(call->block - block->bytes + use->offset);
    }
    job->pitch = 0;
    job->input = NULL;
    return arb_start_job(job, NULL);
}

int arb_start_call(struct arb_call *call)
{
    struct arb_job *job = call->job;
    if (!job) {
        const struct plan *plan = plan_for(call);
        if (!plan)
            return ARB_UNPLANNED;
        job = plan->job;
        job->pitch = job->extent = call->block;
        call->plan_number = plan->number;
        __atomic_store_n(&call->job, job, __ATOMIC_RELEASE); /* the watcher reads it */
    }
    if (call->before && call->before(call))
        return ARB_UNPREPARED;
    void *const token = &call->queue->token;
    job->input = call->input ? call->input : token;
    job->stamp = call->stamp;
    job->timeout = call->timeout;
    if (call->kind.is_uneven)
        return start_on_uneven_blocks(call, job);
    return arb_start_job(job, call->output ? call->output : token);
}

/* Runs the call's job until it ends or pauses. */
static int advance(struct arb_call *call)
{
    if (call->is_started)
        return arb_resume_job(call->job);
    call->is_started = 1;
    if (call->queue->keeps_tallies)
        call->began = now();
    return arb_start_call(call);
}

/* The functions from here to arb_finish are called with the lock, and return with it. */

static void wake_waiters(struct arb_queue *queue)
{
    if (queue->waiters)
        pthread_cond_broadcast(&queue->for_waiters);
}

static void hurry(struct arb_queue *queue)
{
    if (!queue->first)
        return;
    queue->is_hurried = 1;
    pthread_cond_signal(&queue->for_server);
}

static void end_first_call(struct arb_queue *queue, int outcome)
{
    struct arb_call *call = queue->first;
    void (*const ended)(struct arb_call *) = call->ended;
    if (queue->keeps_tallies && outcome == ARB_OK)
        count_call(&queue->tallies, call, now() - call->began);
    queue->first = call->next;
    queue->turn_is_taken = 0;
    __atomic_store_n(&call->outcome, outcome, __ATOMIC_RELEASE);
    wake_waiters(queue);
    if (!queue->first)
        queue->is_hurried = 0;
    if (queue->is_hurried || queue->has_failed)
        pthread_cond_signal(&queue->for_server);
    if (ended) {
        pthread_mutex_unlock(&queue->lock);
        ended(call);
        pthread_mutex_lock(&queue->lock);
    }
}

/* Whether the call's job has stopped at something that only Python can do or explain. */
static int needs_python(const struct arb_call *call)
{
    if (!call->is_started)
        return 0;
    return call->job_status != ARB_PAUSED || call->job->hook >= 0 || call->on_caller;
}

/* Takes the turn and runs the first call. Returns ARB_OK once that has ended, in whatever way.
 * With ARB_PAUSED the turn has been given back, and with ARB_NEEDS_PYTHON it is still held. */
static int take_turn(struct arb_queue *queue, int may_use_python)
{
    struct arb_call *call = queue->first;
    if (queue->has_failed && !call->is_started) {
        end_first_call(queue, ARB_FAILED);
        return ARB_OK;
    }
    queue->turn_is_taken = 1;
    if (!needs_python(call)) {
        pthread_mutex_unlock(&queue->lock);
        const int status = advance(call);
        if (status == ARB_OK && call->after)
            call->after(call);
        pthread_mutex_lock(&queue->lock);
        if (status == ARB_OK) {
            end_first_call(queue, ARB_OK);
            return ARB_OK;
        }
        call->job_status = status;
    }
    if (needs_python(call) && may_use_python)
        return ARB_NEEDS_PYTHON;
    queue->turn_is_taken = 0;
    wake_waiters(queue);
    if (queue->is_hurried) /* the thread that leaves may not come back */
        pthread_cond_signal(&queue->for_server);
    return ARB_PAUSED;
}

static int await_call(struct arb_call *call)
{
    struct arb_queue *queue = call->queue;
    double deadline = 0;
    call->is_abandoned = 0;
    while (call->outcome == ARB_PAUSED) {
        const struct arb_call *first = queue->first;
        const int is_free = !queue->turn_is_taken;
        const int needs_server = is_free && !first->on_caller && (first->on_server || needs_python(first));
        if (is_free && !needs_server) {
            const int status = take_turn(queue, first->on_caller);
            if (status == ARB_NEEDS_PYTHON)
                return status;
            if (status == ARB_PAUSED && !needs_python(queue->first))
                break;
            continue;
        }
        if (needs_server)
            hurry(queue);
        if (deadline == 0)
            deadline = now() + SLICE;
        else if (now() >= deadline)
            break;
        queue->waiters++;
        wait_until(queue, &queue->for_waiters, deadline);
        queue->waiters--;
    }
    call->is_abandoned = call->outcome == ARB_PAUSED; /* until the waiter comes back */
    return call->outcome;
}

static inline void give_number(struct arb_call *call)
{
    if (!call->hash)
        call->hash = hash_of(&call->description);
    if (call->stage != ARB_SECOND_STAGE)
        call->number = ++call->queue->submitted;
    call->stamp = mixed(call->hash, call->number);
}

static void append(struct arb_call *call, int is_started)
{
    struct arb_queue *queue = call->queue;
    call->next = NULL;
    call->is_started = is_started;
    call->is_abandoned = 0;
    call->outcome = ARB_PAUSED;
    if (queue->first)
        queue->last->next = call;
    else
        queue->first = call;
    queue->last = call;
}

void arb_finish(struct arb_call *call, int outcome)
{
    struct arb_queue *queue = call->queue;
    if (arb_is_forked(queue))
        return;
    if (outcome == ARB_OK && call->after)
        call->after(call);
    pthread_mutex_lock(&queue->lock);
    if (queue->first == call)
        end_first_call(queue, outcome);
    pthread_mutex_unlock(&queue->lock);
}

/* For callers. */

int arb_submit(struct arb_call *call, int will_wait)
{
    struct arb_queue *queue = call->queue;
    if (arb_is_forked(queue))
        return ARB_FORKED;
    pthread_mutex_lock(&queue->lock);
    const int has_failed = queue->has_failed;
    if (!has_failed) {
        give_number(call);
        append(call, 0);
        if (!will_wait && !queue->server_is_looking)
            pthread_cond_signal(&queue->for_server);
    }
    pthread_mutex_unlock(&queue->lock);
    return has_failed ? ARB_FAILED : ARB_OK;
}

int arb_outcome(const struct arb_call *call)
{
    return __atomic_load_n(&call->outcome, __ATOMIC_ACQUIRE);
}

int arb_wait(struct arb_call *call)
{
    struct arb_queue *queue = call->queue;
    int status = arb_outcome(call);
    if (status != ARB_PAUSED)
        return status;
    if (arb_is_forked(queue))
        return ARB_FORKED;
    pthread_mutex_lock(&queue->lock);
    status = await_call(call);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

/* A call that has a job starts before it is in the queue, since the lock would take as long as a
 * small call. It enters the queue if it pauses. Until then, its caller must keep the job alive. */
int arb_run(struct arb_call *call, void *input, void *output)
{
    struct arb_queue *queue = call->queue;
    if (arb_is_forked(queue))
        return ARB_FORKED;
    if (arb_failure(queue))
        return ARB_FAILED;
    if (__atomic_load_n(&queue->first, __ATOMIC_ACQUIRE))
        return ARB_BUSY;
    call->input = input;
    call->output = output;
    give_number(call);
    const int starts_early = call->job && !queue->keeps_tallies;
    if (starts_early && (call->job_status = arb_start_call(call)) == ARB_OK)
        return call->outcome = ARB_OK;

    pthread_mutex_lock(&queue->lock);
    int status = call->outcome = ARB_FAILED; /* if it has failed meanwhile, no server is left */
    if (!queue->has_failed || (starts_early && call->on_caller)) {
        append(call, starts_early);
        status = await_call(call);
    }
    pthread_mutex_unlock(&queue->lock);
    return status;
}

void arb_hurry(struct arb_queue *queue)
{
    if (arb_is_forked(queue))
        return;
    pthread_mutex_lock(&queue->lock);
    hurry(queue);
    pthread_mutex_unlock(&queue->lock);
}

static int holds_abandoned_call(const struct arb_queue *queue)
{
    for (const struct arb_call *call = queue->first; call; call = call->next)
        if (call->is_abandoned || call->on_caller)
            return 1;
    return 0;
}

int arb_drain(struct arb_queue *queue)
{
    if (arb_is_forked(queue))
        return ARB_OK;
    pthread_mutex_lock(&queue->lock);
    const double deadline = now() + SLICE;
    hurry(queue);
    queue->waiters++;
    while (queue->first && now() < deadline)
        wait_until(queue, &queue->for_waiters, deadline);
    queue->waiters--;
    const int status = !queue->first ? ARB_OK : holds_abandoned_call(queue) ? ARB_ABANDONED : ARB_PAUSED;
    pthread_mutex_unlock(&queue->lock);
    return status;
}

uint64_t arb_calls_submitted(struct arb_queue *queue)
{
    return __atomic_load_n(&queue->submitted, __ATOMIC_RELAXED);
}

void arb_renumber(struct arb_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->submitted = 0;
    pthread_mutex_unlock(&queue->lock);
}

/* For the communicator's own threads. */

struct arb_call *arb_serve(struct arb_queue *queue)
{
    struct arb_call *for_python = NULL;
    int idle_looks = 0;
    pthread_mutex_lock(&queue->lock);
    while (!for_python) {
        struct arb_call *first = queue->first;
        const int is_servers = first && !first->on_caller;
        if (queue->has_failed && !is_servers)
            break;
        if (is_servers && (queue->is_hurried || queue->has_failed) && !queue->turn_is_taken) {
            if (take_turn(queue, 1) == ARB_NEEDS_PYTHON)
                for_python = first;
        } else if (queue->is_hurried || idle_looks > LOOKS_BEFORE_SLEEPING) {
            pthread_cond_wait(&queue->for_server, &queue->lock);
            idle_looks = 0;
        } else {
            const uint64_t seen = is_servers ? first->number : 0;
            queue->server_is_looking = 1;
            wait_until(queue, &queue->for_server, now() + GRACE);
            queue->server_is_looking = 0;
            queue->is_hurried |= queue->first && queue->first->number == seen;
            idle_looks = is_servers ? 0 : idle_looks + 1;
        }
    }
    pthread_mutex_unlock(&queue->lock);
    return for_python;
}

int arb_watch(struct arb_queue *queue, struct arb_stall *stall)
{
    pthread_mutex_lock(&queue->lock);
    while (!queue->has_failed) {
        const uint64_t seen = queue->first ? queue->first->number : 0;
        wait_until(queue, &queue->for_watcher, now() + SLICE);
        const struct arb_call *first = queue->first;
        if (first && first->number == seen) {
            const struct arb_job *job = __atomic_load_n(&first->job, __ATOMIC_ACQUIRE);
            const int32_t awaited = job ? (int32_t)job->awaited : -1;
            *stall = (struct arb_stall){first->description, first->number, first->is_new, awaited};
            break;
        }
    }
    const int status = queue->has_failed ? ARB_FAILED : ARB_OK;
    pthread_mutex_unlock(&queue->lock);
    return status;
}

/* Failing. */

void arb_fail(struct arb_queue *queue, struct arb_control *control, const char *reason)
{
    if (arb_is_forked(queue))
        return;
    pthread_mutex_lock(&queue->lock);
    if (!queue->has_failed) {
        strncpy(queue->reason, reason, sizeof queue->reason - 1);
        __atomic_store_n(&queue->has_failed, 1, __ATOMIC_RELEASE);
        control->aborted = 1;
        wake_waiters(queue);
        pthread_cond_broadcast(&queue->for_server);
        pthread_cond_broadcast(&queue->for_watcher);
    }
    pthread_mutex_unlock(&queue->lock);
}

const char *arb_failure(struct arb_queue *queue)
{
    return __atomic_load_n(&queue->has_failed, __ATOMIC_ACQUIRE) ? queue->reason : NULL;
}

size_t arb_tallies(struct arb_queue *queue, struct arb_tally *into, size_t room)
{
    size_t found = 0;
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < queue->tallies.capacity; i++)
        if (queue->tallies.entries[i].calls && found++ < room)
            into[found - 1] = queue->tallies.entries[i];
    pthread_mutex_unlock(&queue->lock);
    return found;
}
