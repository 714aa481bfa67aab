/* single_copy.h describes these functions. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "single_copy.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "channel.h"

/* An offer's state is its number and these flags, which are set and never cleared. */
enum {
    ACCEPTED = 1,      /* The receiver has filled in `first_half`. */
    WRITING = 2,       /* The sender has claimed the first half. */
    READING = 4,       /* The receiver has claimed it instead. */
    WRITTEN = 8,       /* The sender's attempt is over, and has worked. */
    NOT_WRITTEN = 16,  /* It is over, and has failed. */
    FINISHED = 32,     /* Only one of the last two is ever set. */
    GIVEN_UP = 64,
    FLAGS = 255,
};

enum { PATIENCE_NS = 2 * TICK_NS };

static bool read_from(const Copier *theirs, void *to, const void *from, size_t length) {
    struct iovec local = {to, length}, remote = {(void *)from, length};
    return process_vm_readv(theirs->pid, &local, 1, &remote, 1, 0) == (ssize_t)length;
}

void copier_open(Copier *mine, uint64_t *mark) {
    mine->mark = *mark = (uint64_t)now_ns();
    mine->mark_address = mark;
    mine->pid = getpid();
}

bool copier_can_reach(const Copier *theirs) {
    /* Ranks in different PID namespaces may know another process by the same number. */
    uint64_t mark;
    return theirs->pid && read_from(theirs, &mark, theirs->mark_address, sizeof(mark)) &&
           mark == theirs->mark;
}

/* Set a flag, unless the offer is old or has any of the flags `unless`. Say if it was set. */
static bool set_flag(Copier *copier, const Offer *offer, uint32_t flag, uint32_t unless) {
    uint32_t state = atomic_load(&copier->state);
    do
        if ((state & ~FLAGS) != offer->number || (state & unless))
            return false;
    while (!atomic_compare_exchange_weak(&copier->state, &state, state | flag));
    wake_all(&copier->state);
    return true;
}

/* Wait a while for any of the flags, and return those that are set. An old offer has them all. */
static uint32_t await_flags(Copier *copier, const Offer *offer, uint32_t flags) {
    for (int64_t began = now_ns();;) {
        uint32_t state = atomic_load(&copier->state);
        if ((state & ~FLAGS) != offer->number)
            return flags;
        int64_t waited = now_ns() - began;
        if ((state & flags) || waited > PATIENCE_NS)
            return state & flags;
        if (waited < YIELD_NS)
            sched_yield();
        else
            sleep_on(&copier->state, state, TICK_NS);
    }
}

bool offer_begin(Copier *mine, Offer *offer) {
    pid_t nobody = 0;
    if (!atomic_compare_exchange_strong(&mine->offering_thread, &nobody, syscall(SYS_gettid)))
        return false;
    offer->number = (mine->state | FLAGS) + 1;
    mine->state = offer->number;
    return true;
}

bool offer_serve(Copier *mine, const Copier *theirs, const Offer *offer) {
    if (await_flags(mine, offer, ACCEPTED | GIVEN_UP) == ACCEPTED) {
        if (set_flag(mine, offer, WRITING, READING | GIVEN_UP)) {
            struct iovec local = {offer->source, offer->length / 2};
            ssize_t count = process_vm_writev(theirs->pid, &local, 1, &theirs->first_half, 1, 0);
            set_flag(mine, offer, count == (ssize_t)local.iov_len ? WRITTEN : NOT_WRITTEN, 0);
        }
        await_flags(mine, offer, FINISHED | GIVEN_UP);
    }
    bool has_arrived = !set_flag(mine, offer, GIVEN_UP, FINISHED);
    mine->offering_thread = 0;
    return has_arrived;
}

/* Say whether the thread that makes an offer is running, or waits inside the kernel. */
static bool may_be_writing(const Copier *theirs) {
    char text[512];
    snprintf(text, sizeof(text), "/proc/%d/task/%d/stat", theirs->pid, theirs->offering_thread);
    FILE *file = fopen(text, "re");
    if (!file)
        return errno != ENOENT && errno != ESRCH;
    text[fread(text, 1, sizeof(text) - 1, file)] = 0;
    fclose(file);
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] && (name_end[2] == 'R' || name_end[2] == 'D');
}

/* Take back the first half from a sender that is late with it, and may be stopped or dead. The
 * kernel reads `first_half` when the write begins. So once that is empty, it is enough to wait for
 * a write that has begun, in the middle of which no thread stops. */
static void revoke_access(Copier *mine, Copier *theirs, const Offer *offer) {
    __atomic_store_n(&mine->first_half.iov_len, 0, __ATOMIC_SEQ_CST);
    set_flag(theirs, offer, GIVEN_UP, FINISHED);
    do
        if (await_flags(theirs, offer, WRITTEN | NOT_WRITTEN)) {
            mine->is_taking = false;
            return;
        }
    while (may_be_writing(theirs));
    /* The sender may yet read `first_half`, so this rank takes no more offers. */
}

bool offer_take(Copier *mine, Copier *theirs, const Offer *offer, char *target) {
    if (!target || atomic_exchange(&mine->is_taking, true)) {
        set_flag(theirs, offer, GIVEN_UP, 0);
        return false;
    }
    size_t half = offer->length / 2;
    mine->first_half = (struct iovec){target, half};
    bool is_whole = set_flag(theirs, offer, ACCEPTED, GIVEN_UP) &&
                    read_from(theirs, target + half, offer->source + half, offer->length - half);
    uint32_t written = NOT_WRITTEN;
    if (!set_flag(theirs, offer, READING, WRITING))
        written = await_flags(theirs, offer, WRITTEN | NOT_WRITTEN);
    if (!written) {
        revoke_access(mine, theirs, offer);
        return false;
    }
    mine->is_taking = false;
    if (is_whole && written != WRITTEN)
        is_whole = read_from(theirs, target, offer->source, half);
    if (is_whole && set_flag(theirs, offer, FINISHED, GIVEN_UP))
        return true;
    set_flag(theirs, offer, GIVEN_UP, 0);
    return false;
}
