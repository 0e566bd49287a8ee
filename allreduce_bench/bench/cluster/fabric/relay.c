/* The relay delays and drops the frames of the emulated network. relay.py runs it in a thread, and
 * explains how the frames get here. */

#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { NODES = 256, BATCH = 16, EVENTS = 64, LONGEST = 1 << 17 };
/* Offsets in a received frame, which starts with the offload, Ethernet and IP headers. */
enum { MAC = 10, MARK = MAC + 4, IP = MAC + 14, TARGET = IP + 19, LEAST = IP + 20 };
#define STOP UINT32_MAX
#define TIMER (UINT32_MAX - 1)
#define MOST_HELD ((int64_t)1 << 30) /* bytes */

/* One direction of a link. A node is the last byte of its address. Times are in nanoseconds. */
typedef struct {
    int32_t in, out, receiver;
    int64_t delay[2], last[2]; /* for frames that the receiver forwards, and for its own */
    uint64_t random;
    _Atomic uint32_t loss[NODES]; /* by destination, out of 2^32 */
} Port;

typedef struct {
    int32_t poller, stop, mark;
    int64_t tolerance;
    _Atomic int64_t frames, late, lateness, spilled;
} Relay;

typedef struct {
    int32_t out, length;
    unsigned char bytes[];
} Frame;

typedef struct {
    int64_t due;
    Frame *frame;
} Entry;

typedef struct {
    Entry *entries;
    size_t count, room;
    int64_t bytes;
} Heap;

static int64_t nanoseconds(struct timespec t) { return t.tv_sec * INT64_C(1000000000) + t.tv_nsec; }

static int64_t now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return nanoseconds(t);
}

static uint32_t draw(uint64_t *state) { /* SplitMix64 */
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return (z ^ z >> 31) >> 32;
}

static int hold(Heap *heap, int64_t due, int out, const unsigned char *bytes, int length) {
    if (heap->count == heap->room) {
        Entry *more = realloc(heap->entries, (2 * heap->room + 64) * sizeof *more);
        if (!more) return 0;
        heap->entries = more, heap->room = 2 * heap->room + 64;
    }
    Frame *frame = heap->bytes < MOST_HELD ? malloc(sizeof *frame + length) : NULL;
    if (!frame) return 0;
    frame->out = out, frame->length = length, heap->bytes += length;
    memcpy(frame->bytes, bytes, length);
    size_t at = heap->count++;
    for (; at && heap->entries[(at - 1) / 2].due > due; at = (at - 1) / 2)
        heap->entries[at] = heap->entries[(at - 1) / 2];
    heap->entries[at] = (Entry){due, frame};
    return 1;
}

static Entry earliest(Heap *heap) {
    Entry *entries = heap->entries, first = entries[0], moved = entries[--heap->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && entries[child + 1].due < entries[child].due;
        if (moved.due <= entries[child].due) break;
        entries[at] = entries[child];
    }
    entries[at] = moved, heap->bytes -= first.frame->length;
    return first;
}

static void release(Relay *relay, Heap *heap) {
    for (int64_t time; heap->count && heap->entries[0].due <= (time = now(CLOCK_MONOTONIC));) {
        Entry next = earliest(heap);
        relay->spilled += send(next.frame->out, next.frame->bytes, next.frame->length, 0) < 0;
        relay->frames++;
        if (time - next.due > relay->tolerance) {
            relay->late++;
            relay->lateness += time - next.due;
        }
        free(next.frame);
    }
}

/* Return when a frame arrived, on the monotonic clock. This uses the kernel's timestamp, so that
 * reading the frame late does not lengthen its delay. */
static int64_t arrival(struct msghdr *message) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    struct timespec stamp;
    if (!header) return now(CLOCK_MONOTONIC);
    memcpy(&stamp, CMSG_DATA(header), sizeof stamp);
    int64_t age = now(CLOCK_REALTIME) - nanoseconds(stamp);
    return now(CLOCK_MONOTONIC) - (age > 0 ? age : 0);
}

static void take(Relay *relay, Heap *heap, Port *port, unsigned char *bytes) {
    for (int n = 0; n < BATCH; n++) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct timespec))];
        struct iovec space = {bytes, LONGEST};
        struct msghdr message = {
            .msg_iov = &space, .msg_iovlen = 1, .msg_control = control,
            .msg_controllen = sizeof control};
        ssize_t length = recvmsg(port->in, &message, MSG_DONTWAIT);
        if (length < 0) return;
        if (length < LEAST || bytes[MARK] != relay->mark) continue;
        uint32_t loss = port->loss[bytes[TARGET]];
        if (loss && draw(&port->random) < loss) continue;
        int own = bytes[TARGET] == port->receiver;
        int64_t due = arrival(&message) + port->delay[own];
        port->last[own] = due = due > port->last[own] ? due : port->last[own] + 1; /* in order */
        memset(bytes + MAC, 0, 6);                                           /* loopback's own */
        relay->spilled += !hold(heap, due, port->out, bytes, length);
    }
}

/* Make this thread wake up promptly, even when polling ranks keep every core busy. Ask for
 * real-time priority. If that is refused, ask for a short time slice, which needs no privilege. */
static void hurry(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice, deadline, period;
    } urgent = {sizeof urgent, SCHED_FIFO, .priority = 1},
      brief = {sizeof brief, SCHED_OTHER, .nice = nice(0), .slice = 100000};
    if (syscall(SYS_sched_setattr, 0, &urgent, 0)) syscall(SYS_sched_setattr, 0, &brief, 0);
    prctl(PR_SET_TIMERSLACK, 1);
}

int arb_relay_watch(Relay *relay, int handle, uint32_t number) {
    struct epoll_event event = {EPOLLIN, {.u32 = number}};
    return epoll_ctl(relay->poller, EPOLL_CTL_ADD, handle, &event) ? errno : 0;
}

/* Relay frames until the descriptor `relay->stop` becomes readable. Return 0, or an errno. */
int arb_relay_run(Relay *relay, Port *ports) {
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), stopped = 0;
    unsigned char *bytes = malloc(LONGEST);
    int error = timer < 0 || !bytes ? errno : arb_relay_watch(relay, timer, TIMER);
    if (!error) error = arb_relay_watch(relay, relay->stop, STOP);
    Heap heap = {0};
    hurry();
    for (int64_t armed = 0; !error && !stopped;) {
        int64_t due = heap.count ? heap.entries[0].due : 0;
        struct itimerspec alarm = {.it_value = {due / 1000000000, due % 1000000000}};
        if (due != armed) timerfd_settime(timer, TFD_TIMER_ABSTIME, &alarm, NULL);
        armed = due;
        struct epoll_event events[EVENTS];
        int count = epoll_wait(relay->poller, events, EVENTS, -1);
        if (count < 0 && errno != EINTR) error = errno;
        for (int n = 0; n < count; n++) {
            uint32_t number = events[n].data.u32;
            stopped |= number == STOP;
            if (number < TIMER) take(relay, &heap, &ports[number], bytes);
            release(relay, &heap);
        }
    }
    while (heap.count) free(earliest(&heap).frame);
    free(heap.entries), free(bytes), close(timer);
    return error;
}
