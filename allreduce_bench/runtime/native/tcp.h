/* Messages over our own TCP connections. transports/tcp.py makes the connections.
 *
 * Nothing blocks but arb_tcp_sleep, and only one thread at a time may use a set of sockets. */
#ifndef ARB_TCP_H
#define ARB_TCP_H

#include <stddef.h>
#include <stdint.h>

/* What precedes a message's bytes on a connection. All hosts must have one byte order. */
struct arb_header {
    uint64_t stamp; /* of the call */
    uint32_t tag, bytes;
};

/* A send or a receive. It and its memory must live until it is complete, or its call has failed. */
struct arb_message {
    struct arb_header header;
    char *memory;
    size_t moved; /* bytes so far; a send counts its header too */
    struct arb_message *next;
    int32_t is_complete;
};

struct arb_connection;
struct pollfd;

/* One rank's connections. */
struct arb_sockets {
    int32_t peers;
    int32_t broken_peer; /* after an error: whose connection had it */
    int32_t busy_count;  /* of the connections that have messages under way */
    int32_t unsent;      /* how many sends are not complete */
    struct arb_connection **by_peer, **busy;
    struct pollfd *polled; /* one for each busy connection */
};

/* Returns null if there is no memory. */
struct arb_sockets *arb_tcp_new(int peers);
/* Frees the memory. The caller closes the sockets. */
void arb_tcp_free(struct arb_sockets *sockets);
/* Uses the connected `socket` for `peer`. */
int arb_tcp_attach(struct arb_sockets *sockets, int peer, int socket);

/* Begins a message whose header and memory are set. A peer's sends leave in the order in which they
 * begin. A receive takes the message that has its header's stamp and tag. */
int arb_tcp_start(struct arb_sockets *sockets, int peer, int is_send, struct arb_message *message);
/* Sends and receives a little on each busy connection. Returns 1 if any byte moved, 0 if none did,
 * or a negative status. */
int arb_tcp_move(struct arb_sockets *sockets);
/* Sleeps until a byte can move, for at most `milliseconds`. */
void arb_tcp_sleep(struct arb_sockets *sockets, int milliseconds);

#endif
