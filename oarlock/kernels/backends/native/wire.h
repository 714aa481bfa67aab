/* The Wire type, which moves the bytes of messages through an arena or over sockets, and the
 * Messenger type, which sends and receives on one without Python. wire.py describes the first, and
 * _native.pyi the second. */
#pragma once

#include "port.h"

#include "arena.h"

/* This many bytes take only microseconds to copy, so the GIL is kept meanwhile. */
enum { QUICK_BYTES = 72 << 10 };

/* A message's head is its fields and then its note. wire.py has the same two numbers. */
enum { FIELDS_BYTES = 24, LONGEST_NOTE = 24 << 10, LONGEST_HEAD = FIELDS_BYTES + LONGEST_NOTE };

typedef struct {
    uint32_t context;
    int64_t tag;
    uint64_t length;
    uint32_t note_length;
} Fields;

/* A link is one direction between this rank and another. */
typedef struct {
    int neighbour; /* the other rank's number in the arena, or -1 */
    int socket;    /* the descriptor of `connection`, or -1 */
    PyObject *connection;
    bool sending;
    _Atomic bool is_shut, has_hung_up; /* by this end, and by the other */
    /* A messenger may use the link unless this is 0. From this time on it must check the receiver
     * before it sends. It takes the lock to send without the GIL. */
    int64_t direct_until;
    PyObject *lock;
} Link;

typedef struct {
    PyObject_HEAD
    int size;
    Link *links;         /* two for each rank */
    Arena *arena;          /* This is NULL if there is none, or if it has been released. */
    int users;           /* the threads that are at work here without the GIL */
    bool is_closed;
    unsigned long forks; /* If the process's own count differs, this is a forked child. */
} Wire;

extern PyTypeObject WireType, MessengerType;

/* All functions need the GIL. Those that can fail then set an exception. */

static inline Link *link_of(Wire *self, long rank, bool sending) {
    return &self->links[2 * rank + sending];
}

void write_fields(char *head, const Fields *fields);

/* Say whether the next message's whole head has come. If so, copy it and read its fields. */
bool wire_peek(Wire *self, Link *link, char head[LONGEST_HEAD], Fields *fields);

/* Say whether a message of this many bytes is sure to be sent without a wait. */
bool wire_has_room(Wire *self, const Link *link, size_t bytes);

/* Move a message of which `*done` bytes have moved, and add to that. Without `may_wait` this keeps
 * the GIL and stops where it would have to wait. Otherwise it stops after about a tick. */
bool wire_move(Wire *self, Link *link, Flow *flow, size_t *done, bool may_wait);

/* Wait for up to a tick until more may have come on one of the links. */
bool wire_wait(Wire *self, Link *const *links, int count);

void wire_shut(Link *link);

/* messenger.c */
bool intern_message_words(void);
