/* What the core's functions return. A positive status is the library's own error code. */
#ifndef ARB_STATUS_H
#define ARB_STATUS_H

enum arb_status {
    ARB_OK = 0,
    /* Of a job. */
    ARB_ABORTED = -1,
    ARB_TIMED_OUT = -2,
    ARB_PAUSED = -3,       /* not finished yet: handle signals or run the hook, and go on */
    ARB_PEER_ENDED = -4,   /* the process of the awaited peer has ended */
    ARB_PEER_FAILED = -5,  /* a peer has announced that the group has failed */
    ARB_DISCONNECTED = -6, /* the connection to the awaited peer has ended */
    ARB_GARBLED = -7,      /* the awaited peer sent a message of the wrong length */
    /* Of a call in a queue. */
    ARB_UNPLANNED = -8,     /* the call has no job yet */
    ARB_UNPREPARED = -9,    /* the call's `before` function failed */
    ARB_NEEDS_PYTHON = -10, /* the caller has the turn, and must end the call with arb_finish */
    ARB_FAILED = -11,       /* the group has failed; arb_failure says why */
    ARB_REFUSED = -12,      /* all ranks refused the call, and the group is still usable */
    ARB_FORKED = -13,       /* the queue belongs to the parent of this process */
    ARB_BUSY = -14,         /* a blocking call began before the previous one had ended */
    ARB_ABANDONED = -15,    /* someone stopped waiting for a call that has not ended */
};

#endif
