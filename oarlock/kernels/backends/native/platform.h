/* These are the primitives for waiting. They are the code that is specific to Linux or to a CPU. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Values that different ranks write are kept this many bytes apart, so that they do not share a
 * cache line. That is two cache lines, because x86 prefetches lines in pairs. */
#define APART 128

/* Tells the processor that this thread is spinning in a wait loop. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* Most cores take `yield` in no time, which would cut a spin short. */
#endif
}

/* Returns the monotonic clock in nanoseconds. */
static inline int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* If `*word` still equals `seen`, sleeps until wake_all is called on it, for at most `ns`
 * nanoseconds. Returns false if a timeout or a signal ended the sleep, and otherwise true. */
static inline bool sleep_on(_Atomic uint32_t *word, uint32_t seen, int64_t ns) {
    struct timespec limit = {ns / 1000000000, ns % 1000000000};
    return syscall(SYS_futex, word, FUTEX_WAIT, seen, &limit, NULL, 0) == 0 || errno == EAGAIN;
}

/* Wakes every thread, in any process, that is in sleep_on for this word. */
static inline void wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
