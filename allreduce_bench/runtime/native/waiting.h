/* How a rank waits for a peer: it spins, then yields its core, and then sleeps.
 *
 * Spinning is the quickest while the peer runs on another core, and a waste if the peer needs this
 * one. So a rank does not spin beside a peer, and spins for less each time that a spin was in vain.
 * Yielding is the quickest way to hand the core to a peer. But beside a busy program each yield
 * gives away a whole time slice, so if yields keep being slow, ranks sleep instead for a while, and
 * the peer wakes them. A wait for a socket goes the same way, and sleeps in poll(). */
#ifndef ARB_WAITING_H
#define ARB_WAITING_H

#include <limits.h>
#include <sched.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "clock.h"
#include "core.h"
#include "peers.h"

enum { LONGEST_SPIN = 1 << 14, MOST_SPIN_SHIFT = 4, SPINS_BEFORE_LOOKING = 32 };
enum { LONGEST_SOCKET_SPIN = 64 }; /* each of its turns makes a system call */
/* Seconds. */
static const double LONG_WAIT = 0.01;   /* after which a rank sleeps in any case */
static const double LONG_SOCKET_WAIT = 0.001; /* after which a rank that waits on sockets sleeps */
static const double LONG_CROWDED_SOCKET_WAIT = 0.0002; /* the same limit, if ranks outnumber cores */
static const double LOOK_FOR_PEER_EVERY = 0.004;
static const double SLOW_YIELD = 0.0005;
static const double SHORTEST_REST = 0.004, LONGEST_REST = 0.2; /* from yielding */
static const double PAUSE_EVERY = 0.05;

/* How yielding has gone in this process. A yield is slow if it gave the core to another program,
 * which is harmless now and then. */
enum { SLOW_WAITS_FORGIVEN = 2, QUICK_WAITS_TO_FORGET = 16 };
static _Atomic int slow_waits, quick_waits; /* the latter since the last slow one */
static _Atomic double yields_resume_at;

static void note_yields(int were_slow)
{
    if (!were_slow) {
        if (slow_waits && ++quick_waits >= QUICK_WAITS_TO_FORGET)
            slow_waits = 0;
        return;
    }
    quick_waits = 0;
    const int beyond = slow_waits - SLOW_WAITS_FORGIVEN;
    const double rest = beyond < 0 ? 0 : SHORTEST_REST * (1 << beyond);
    if (rest < LONGEST_REST)
        slow_waits++;
    yields_resume_at = now() + (rest < LONGEST_REST ? rest : LONGEST_REST);
}

/* The progress of one wait, since the job last paused. */
struct wait {
    unsigned spins, spin_limit;
    double began;        /* 0 until the spin is over */
    double looked_at;    /* when it began, or last looked whether its peer has left */
    int is_long;         /* it has lasted LONG_WAIT */
    int saw_peer_ended, has_yielded, had_slow_yield;
};

static inline int has_busy_sockets(const struct arb_job *job)
{
    return job->sockets && job->sockets->busy_count;
}

static inline struct wait begin_wait(const struct arb_job *job)
{
    /* Messages move only while the library or the system is called: once in each turn of a spin. */
    const unsigned shift = job->pending ? MOST_SPIN_SHIFT : job->spin_shift;
    const unsigned longest = has_busy_sockets(job) ? LONGEST_SOCKET_SPIN : LONGEST_SPIN;
    return (struct wait){.spin_limit = job->control->oversubscribed ? 0 : longest >> shift};
}

/* Tells the host's other ranks which core this one is on, and returns that as the board has it. */
static inline int32_t publish_core(struct arb_seat *own)
{
#ifdef __linux__
    const int32_t core = 1 + sched_getcpu();
#else
    const int32_t core = 0;
#endif
    if (atomic_load_explicit(&own->core, memory_order_relaxed) != core)
        atomic_store_explicit(&own->core, core, memory_order_relaxed);
    return core;
}

static int shares_its_core(const struct arb_control *control)
{
    struct arb_board *board = control->board;
    const int32_t core = board ? publish_core(&board->seats[control->seat]) : 0;
    for (int seat = 0; core && seat < control->seats; seat++)
        if (seat != control->seat && board->seats[seat].core == core)
            return 1;
    return 0;
}

static inline void publish_idleness(const struct arb_control *control, double since)
{
    struct arb_board *board = control->board;
    if (!board)
        return;
    if (since)
        publish_core(&board->seats[control->seat]);
    atomic_store_explicit(&board->seats[control->seat].idle_at, since, memory_order_relaxed);
}

/* Whether the core has just been with another program: all ranks on it have long been waiting.
 * With no board, this rank is taken for the only one on its host. */
static int core_was_taken(const struct arb_control *control, double time)
{
    struct arb_board *board = control->board;
    if (!board)
        return 1;
    const int32_t core = board->seats[control->seat].core;
    for (int seat = 0; seat < control->seats; seat++) {
        const double idle_at = board->seats[seat].idle_at;
        if (board->seats[seat].core == core && (idle_at == 0 || time - idle_at < SLOW_YIELD))
            return 0;
    }
    return 1;
}

static inline void end_wait(struct arb_job *job, const struct wait *wait)
{
    if (wait->has_yielded)
        note_yields(wait->had_slow_yield);
    const int spun_in_vain = wait->began != 0;
    if (spun_in_vain)
        publish_idleness(job->control, 0);
    if (spun_in_vain && job->spin_shift < MOST_SPIN_SHIFT)
        job->spin_shift++;
    else if (!spun_in_vain && job->spin_shift > 0)
        job->spin_shift--;
}

static inline int can_be_woken(const struct arb_control *control)
{
#ifdef __linux__
    return control->board != NULL;
#else
    return 0;
#endif
}

/* The load of `sleepers` may pass the store of the flag, since a fence would slow every call. The
 * kernel looks at the flag again before a rank sleeps, and a sleep is short in any case. */
static inline void raise_flag(const struct arb_job *job, _Atomic uint64_t *flag, uint64_t value)
{
    atomic_store_explicit(flag, value, memory_order_release);
#ifdef __linux__
    struct arb_board *board = job->control->board;
    if (board && atomic_load_explicit(&board->sleepers, memory_order_relaxed))
        syscall(SYS_futex, flag, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#endif
}

/* Sleeps until `flag` no longer holds `seen`, or for a short while. */
static void sleep_on(const struct arb_job *job, _Atomic uint64_t *flag, uint64_t seen, double waited)
{
#ifdef __linux__
    struct arb_board *board = job->control->board;
    if (board) {
        const int must_move_messages = job->wire.iprobe || has_busy_sockets(job);
        const struct timespec most = {0, must_move_messages ? 1000000 : 5000000};
        const union { uint64_t flag; uint32_t first_word; } old = {seen};
        atomic_fetch_add(&board->sleepers, 1);
        syscall(SYS_futex, flag, FUTEX_WAIT, old.first_word, &most, NULL, 0);
        atomic_fetch_sub(&board->sleepers, 1);
        return;
    }
#endif
    const double seconds = waited / 64 < 0.001 ? waited / 64 : 0.001;
    nanosleep(&(struct timespec){0, (long)(seconds * 1e9)}, NULL);
}

/* Returns the status with which a wait that has outlasted its spin must end now, or ARB_OK. */
static int reason_to_stop(struct arb_job *job, struct wait *wait, double time)
{
    const struct arb_control *control = job->control;
    if (atomic_load_explicit(&control->aborted, memory_order_relaxed))
        return ARB_ABORTED;
    if (wait->saw_peer_ended) /* and the look since then has found no last answer */
        return ARB_PEER_ENDED;
    if (job->waiting_since == 0)
        job->waiting_since = time;
    if (job->next_pause == 0)
        job->next_pause = time + PAUSE_EVERY;
    if (wait->began == 0)
        wait->began = wait->looked_at = time;
    const double waited = time - job->waiting_since;
    wait->is_long = waited > LONG_WAIT;
    if (waited > (job->timeout ? job->timeout : control->timeout))
        return ARB_TIMED_OUT;
    return time > job->next_pause ? ARB_PAUSED : ARB_OK;
}

static void look_for_peer(const struct arb_job *job, struct wait *wait, double time)
{
    if (time - wait->looked_at > LOOK_FOR_PEER_EVERY) {
        wait->looked_at = time;
        wait->saw_peer_ended = has_left(job->control, (int)job->awaited);
    }
}

static void yield_and_note(const struct arb_control *control, struct wait *wait, double time)
{
    sched_yield();
    const double back = now();
    wait->has_yielded = 1;
    wait->had_slow_yield |= back - time > SLOW_YIELD && core_was_taken(control, back);
}

/* One turn of a wait whose spin is over. `flag` is null in a wait for one of MPI's messages. */
static int yield_or_sleep(struct arb_job *job, struct wait *wait, _Atomic uint64_t *flag, uint64_t seen)
{
    const struct arb_control *control = job->control;
    const double time = now();
    const int status = reason_to_stop(job, wait, time);
    if (status)
        return status;
    look_for_peer(job, wait, time);
    if (flag)
        publish_idleness(control, time);
    if (!flag || job->pending)
        sched_yield();
    else if (wait->is_long || (time < yields_resume_at && can_be_woken(control)))
        sleep_on(job, flag, seen, time - job->waiting_since);
    else
        yield_and_note(control, wait, time);
    return ARB_OK;
}

/* Takes a turn of a wait's spin, and returns 0 if the spin is over. */
static inline int spin(const struct arb_job *job, struct wait *wait)
{
    if (wait->spins >= wait->spin_limit)
        return 0;
    if (++wait->spins == SPINS_BEFORE_LOOKING && shares_its_core(job->control))
        wait->spin_limit = 0;
#if defined(__aarch64__)
    __asm__ volatile("yield");
#elif defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    return 1;
}

/* One turn of a wait. The clock and the abort flag stay off the path of a short wait. */
static inline int idle(struct arb_job *job, struct wait *wait, _Atomic uint64_t *flag, uint64_t seen)
{
    return spin(job, wait) ? ARB_OK : yield_or_sleep(job, wait, flag, seen);
}

/* The same in a wait for a socket. It does not look for its peer, whose last bytes may still be on
 * their way: the socket tells when that peer has gone. */
static inline int idle_on_sockets(struct arb_job *job, struct wait *wait)
{
    if (spin(job, wait))
        return ARB_OK;
    const struct arb_control *control = job->control;
    const double time = now();
    const int status = reason_to_stop(job, wait, time);
    if (status)
        return status;
    publish_idleness(control, time);
    const double yields_for = control->oversubscribed ? LONG_CROWDED_SOCKET_WAIT : LONG_SOCKET_WAIT;
    if (time - job->waiting_since > yields_for || time < yields_resume_at)
        arb_tcp_sleep(job->sockets, job->wire.iprobe ? 1 : 10); /* MPI must move too */
    else
        yield_and_note(control, wait, time);
    return ARB_OK;
}

#endif
