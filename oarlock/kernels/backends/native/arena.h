/* Streams of bytes between the ranks of one host, in memory that grows only with their number.
 * Nothing here knows about Python or needs the GIL.
 *
 * Each rank has an arena of *cells* for all that it sends, and one *mail slot* for all that it
 * receives. A sender fills a cell, and links it into the receiver's slot with one atomic operation,
 * so a sender that dies holds up no other. The receiver takes all cells out of its slot at once,
 * and sorts them by sender. When it has read one, it keeps that and gives the sender one of its own
 * instead. Writing where it has just read spares its next message a trip to the other core's cache.
 * Most of a long message bypasses the cells, if the system permits a single copy (single_copy.h).
 *
 * Receivers that are slow to read could use up an arena, and yet a message to another must go
 * through. Its cell then lies further on in the same file, is reached by system calls, and is given
 * back to the system once it has been read. Such a cell is called a *spill*.
 *
 * Any thread may use the arena, but only one at a time may use each direction with each rank.
 */
#pragma once

#include <stdint.h>

#include "sockets.h"

typedef struct Arena Arena;

/* Return the bytes that the arenas of `size` ranks take in their file. */
size_t arena_file_bytes(int size);

/* Use the file from the page at `offset` on. The arena keeps a descriptor of its own. A function
 * here that fails returns NULL or false, and sets errno. */
Arena *arena_new(int descriptor, size_t offset, int rank, int size, bool crowded);
void arena_free(Arena *arena);

/* Map the memory. All that follows needs this, and a group that passes no messages does without. */
bool arena_open(Arena *arena);
/* Reserve this rank's cells, so that touching one cannot raise SIGBUS. Sending needs this too. */
bool arena_reserve(Arena *arena);

/* Tell the other ranks that this one will neither send nor receive any more. */
void arena_close(Arena *arena);
bool arena_is_closed(const Arena *arena, int rank);

/* Do what flow_advance does, for a message of which `done` bytes have moved. The flow's first part
 * is the message's head. FLOW_BROKEN means that the system has refused memory, and sets errno. */
Progress arena_advance(Arena *arena, int rank, Flow *flow, size_t done);

/* Begin to fetch a rank's slot, which takes about as long as preparing a small message for it. */
void arena_expect_send(const Arena *arena, int rank);

/* Copy up to `length` bytes that have come from a rank, leave them unread, and return how many. */
size_t arena_peek(Arena *arena, int rank, char *buffer, size_t length);

/* Say whether a message of this many bytes is sure to be sent without a wait. */
bool arena_has_room(Arena *arena, int rank, size_t bytes);

/* Say whether a blocked flow to one of these ranks, or from one, may be able to go on. */
bool arena_is_ready(Arena *arena, const int *ranks, int count, bool sending);
/* Spin for some microseconds until arena_is_ready, and return that. */
bool arena_spin(Arena *arena, const int *ranks, int count, bool sending);
/* Yield and then sleep, for up to a tick, until arena_is_ready, and return that. A signal ends
 * the wait too. */
bool arena_await(Arena *arena, const int *ranks, int count, bool sending);
