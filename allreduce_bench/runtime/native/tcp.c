/* The TCP transport: nonblocking sockets, driven by the thread that runs the call.
 *
 * Messages on a connection come in the order of the sender's tape. A tape posts all earlier receives
 * before it waits for a later one, so nothing needs to be buffered: a message whose receive is not
 * posted yet just stays where it is. So does a message of another call, for ever. The ranks then
 * stall, and compare their calls.
 *
 * Each turn moves at most SLICE bytes each way on a connection. So a rank keeps receiving while it
 * sends, and the tape can reduce each piece while that is still in the cache. Smaller slices
 * were slower, since each ends in a short packet. MSG_MORE did not change that, and MSG_ZEROCOPY
 * was much slower between network namespaces, where the kernel copies after all. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "tcp.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "status.h"

enum { SLICE = 1 << 20, INBOX = 8 << 10, HEADER = sizeof(struct arb_header) }; /* bytes */
/* With more busy connections than this, one poll() is quicker than trying each. */
enum { MOST_TRIED = 2 };

struct message_list {
    struct arb_message *first, *last;
};

struct arb_connection {
    int peer, socket, is_busy;
    struct message_list sends, receives; /* the receives are those whose header has not come */
    struct arb_message *arriving;        /* the receive whose bytes come next, if any */
    size_t sent_this_turn;
    /* Headers are read into the inbox, with whatever follows them. So one system call fetches a whole
     * short message, or several. The bytes from `start` to `end` have not been used yet. */
    size_t start, end;
    char inbox[INBOX];
};

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Making and freeing. */

struct arb_sockets *arb_tcp_new(int peers)
{
    struct arb_sockets *sockets = calloc(1, sizeof *sockets);
    if (!sockets)
        return NULL;
    sockets->by_peer = calloc(peers, sizeof *sockets->by_peer);
    sockets->busy = calloc(peers, sizeof *sockets->busy);
    sockets->polled = calloc(peers, sizeof *sockets->polled);
    if (!sockets->by_peer || !sockets->busy || !sockets->polled) {
        arb_tcp_free(sockets);
        return NULL;
    }
    sockets->peers = peers;
    return sockets;
}

void arb_tcp_free(struct arb_sockets *sockets)
{
    for (int peer = 0; peer < sockets->peers; peer++)
        free(sockets->by_peer[peer]);
    free(sockets->by_peer);
    free(sockets->busy);
    free(sockets->polled);
    free(sockets);
}

int arb_tcp_attach(struct arb_sockets *sockets, int peer, int socket)
{
    struct arb_connection **connection = &sockets->by_peer[peer];
    if (!*connection && !(*connection = calloc(1, sizeof **connection)))
        return ARB_FAILED;
    (*connection)->peer = peer;
    (*connection)->socket = socket;
    return ARB_OK;
}

/* Lists of messages. */

static void append(struct message_list *list, struct arb_message *message)
{
    message->next = NULL;
    if (list->first)
        list->last->next = message;
    else
        list->first = message;
    list->last = message;
}

/* Removes and returns the receive that `header` is for, or returns null if it is not posted. */
static struct arb_message *take_receive(struct message_list *list, const struct arb_header *header)
{
    struct arb_message *previous = NULL, *message = list->first;
    while (message && (message->header.stamp != header->stamp || message->header.tag != header->tag)) {
        previous = message;
        message = message->next;
    }
    if (!message)
        return NULL;
    if (previous)
        previous->next = message->next;
    else
        list->first = message->next;
    if (list->last == message)
        list->last = previous;
    return message;
}

/* One connection. These functions return 1 if bytes moved, 0 if none did, or a negative status. */

/* Interprets the result of a system call that moved no byte. */
static int nothing_moved(ssize_t result)
{
    const int must_wait = result < 0 && (errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR);
    return must_wait ? 0 : ARB_DISCONNECTED;
}

static ssize_t send_rest(int socket, struct arb_message *message)
{
    const size_t of_header = least(message->moved, HEADER), of_data = message->moved - of_header;
    struct iovec parts[] = {
        {(char *)&message->header + of_header, HEADER - of_header},
        {message->memory + of_data, least(message->header.bytes - of_data, SLICE)},
    };
    const struct msghdr both = {.msg_iov = parts, .msg_iovlen = 2};
    return sendmsg(socket, &both, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static int send_some(struct arb_sockets *sockets, struct arb_connection *connection)
{
    int has_moved = 0;
    while (connection->sends.first && connection->sent_this_turn < SLICE) {
        struct arb_message *message = connection->sends.first;
        const ssize_t sent = send_rest(connection->socket, message);
        if (sent <= 0)
            return has_moved ? 1 : nothing_moved(sent);
        has_moved = 1;
        connection->sent_this_turn += sent;
        message->moved += sent;
        if (message->moved < HEADER + (size_t)message->header.bytes)
            break;
        message->is_complete = 1;
        connection->sends.first = message->next;
        sockets->unsent--;
    }
    return has_moved;
}

static void count_arrived(struct arb_connection *connection, size_t bytes)
{
    struct arb_message *message = connection->arriving;
    message->moved += bytes;
    if (message->moved == message->header.bytes) {
        message->is_complete = 1;
        connection->arriving = NULL;
    }
}

/* Hands what the inbox holds to the posted receives, as far as there are any for it. */
static int empty_inbox(struct arb_connection *connection)
{
    while (connection->end - connection->start >= HEADER) {
        struct arb_header header;
        memcpy(&header, connection->inbox + connection->start, HEADER);
        struct arb_message *message = take_receive(&connection->receives, &header);
        if (!message)
            break;
        if (header.bytes != message->header.bytes)
            return ARB_GARBLED;
        connection->start += HEADER;
        const size_t bytes = least(header.bytes, connection->end - connection->start);
        if (bytes)
            memcpy(message->memory, connection->inbox + connection->start, bytes);
        connection->start += bytes;
        connection->arriving = message;
        count_arrived(connection, bytes); /* if the message is not complete, the inbox is empty */
    }
    return ARB_OK;
}

static int wants_bytes(const struct arb_connection *connection)
{
    const int holds_header = connection->end - connection->start >= HEADER;
    return connection->arriving || (connection->receives.first && !holds_header);
}

static int receive_header(struct arb_connection *connection)
{
    const size_t kept = connection->end - connection->start; /* the first part of a header */
    memmove(connection->inbox, connection->inbox + connection->start, kept);
    connection->start = 0;
    connection->end = kept;
    const ssize_t received = recv(connection->socket, connection->inbox + kept, INBOX - kept, MSG_DONTWAIT);
    if (received <= 0)
        return nothing_moved(received);
    connection->end += received;
    const int status = empty_inbox(connection);
    return status ? status : 1;
}

static int receive_data(struct arb_connection *connection)
{
    const struct arb_message *message = connection->arriving;
    const size_t wanted = least(message->header.bytes - message->moved, SLICE);
    const ssize_t received = recv(connection->socket, message->memory + message->moved, wanted, MSG_DONTWAIT);
    if (received <= 0)
        return nothing_moved(received);
    count_arrived(connection, received);
    return 1;
}

static int receive_some(struct arb_connection *connection)
{
    if (connection->arriving)
        return receive_data(connection);
    if (!wants_bytes(connection))
        return 0;
    const int result = receive_header(connection);
    const int is_more_likely = result > 0 && connection->arriving && connection->end == INBOX;
    return is_more_likely && receive_data(connection) < 0 ? ARB_DISCONNECTED : result;
}

/* All connections. */

static int blame(struct arb_sockets *sockets, const struct arb_connection *connection, int status)
{
    sockets->broken_peer = connection->peer;
    return status;
}

static int has_messages(const struct arb_connection *connection)
{
    return connection->sends.first || connection->receives.first || connection->arriving;
}

static void drop_idle_connections(struct arb_sockets *sockets)
{
    int kept = 0;
    for (int i = 0; i < sockets->busy_count; i++) {
        struct arb_connection *connection = sockets->busy[i];
        connection->is_busy = has_messages(connection);
        if (connection->is_busy)
            sockets->busy[kept++] = connection;
        else
            connection->sent_this_turn = 0;
    }
    sockets->busy_count = kept;
}

int arb_tcp_start(struct arb_sockets *sockets, int peer, int is_send, struct arb_message *message)
{
    struct arb_connection *connection = sockets->by_peer[peer];
    message->moved = 0;
    message->is_complete = 0;
    sockets->unsent += is_send;
    append(is_send ? &connection->sends : &connection->receives, message);
    const int result = is_send ? send_some(sockets, connection) : empty_inbox(connection);
    if (result < 0)
        return blame(sockets, connection, result);
    if (!connection->is_busy && has_messages(connection)) {
        connection->is_busy = 1;
        sockets->busy[sockets->busy_count++] = connection;
    }
    return ARB_OK;
}

static void poll_busy_connections(struct arb_sockets *sockets, int milliseconds)
{
    for (int i = 0; i < sockets->busy_count; i++) {
        const struct arb_connection *connection = sockets->busy[i];
        const short events = (wants_bytes(connection) ? POLLIN : 0) | (connection->sends.first ? POLLOUT : 0);
        sockets->polled[i] = (struct pollfd){events ? connection->socket : -1, events, 0};
    }
    poll(sockets->polled, sockets->busy_count, milliseconds);
}

int arb_tcp_move(struct arb_sockets *sockets)
{
    const int polls = sockets->busy_count > MOST_TRIED;
    if (polls)
        poll_busy_connections(sockets, 0);
    int has_moved = 0;
    for (int i = 0; i < sockets->busy_count; i++) {
        struct arb_connection *connection = sockets->busy[i];
        connection->sent_this_turn = 0;
        if (polls && !sockets->polled[i].revents)
            continue;
        const int sent = send_some(sockets, connection);
        const int received = sent < 0 ? sent : receive_some(connection);
        if (received < 0)
            return blame(sockets, connection, received);
        has_moved |= sent | received;
    }
    drop_idle_connections(sockets);
    return has_moved;
}

void arb_tcp_sleep(struct arb_sockets *sockets, int milliseconds)
{
    poll_busy_connections(sockets, milliseconds);
}
