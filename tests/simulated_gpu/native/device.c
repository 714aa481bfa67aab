#include "device.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    INSTALLED_DEVICES = 4, /* as nvml.c reports */
    QUEUE_LENGTH = 1024,
    START_DELAY_NS = 2000000,
    SECOND_NS = 1000000000,
    RUBBISH = 0xA5,
    REFUSED_EXIT_CODE = 70,
};

typedef struct Work {
    void (*run)(void *);
    struct Work *next;
    struct timespec due;
    max_align_t data[];
} Work;

struct Stream {
    pthread_mutex_t mutex;
    pthread_cond_t has_work, has_progressed;
    Work *first, *last;
    _Atomic uint64_t queued, finished;
    uint64_t awaited; /* Work before this position starts without delay. */
    int device;
    bool blocking; /* It takes turns with the default stream. */
    Stream *next;
};

typedef struct {
    pthread_mutex_t lock;
    Stream *_Atomic streams;
    Stream *_Atomic default_stream; /* It exists once the context does. */
    _Atomic int fault;
} Device;

static Device devices[INSTALLED_DEVICES];
static _Thread_local int current_device;
static _Thread_local bool has_selected;
static _Thread_local Counts counts;

Counts *simulated_counts(void) { return &counts; }

void refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("the simulated GPU refuses: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    _exit(REFUSED_EXIT_CODE);
}

/* Devices */

static int visible[INSTALLED_DEVICES], visible_count;

/* The names are those that nvml.c gives. Its last GPU has the MIG instances. */
static int physical_index_of(const char *name) {
    int index;
    if (strncmp(name, "MIG-", 4) == 0)
        return INSTALLED_DEVICES - 1;
    if (sscanf(name, "GPU-a%d", &index) == 1 || sscanf(name, "%d", &index) == 1)
        return index;
    return -1;
}

static void read_visible_devices(void) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    char *names = strdup(mask ? mask : "0,1,2,3"), *rest = names;
    while (rest && visible_count < INSTALLED_DEVICES) {
        int index = physical_index_of(strsep(&rest, ","));
        if (index < 0 || index >= INSTALLED_DEVICES)
            break;
        visible[visible_count++] = index;
    }
    free(names);
}

int device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_visible_devices);
    return visible_count;
}

int device_physical_index(int device) { return visible[device]; }
int device_current(void) { return current_device; }
bool device_is_selected(void) { return has_selected; }
bool device_has_context(int device) { return devices[device].default_stream != NULL; }
void device_set_fault(int device, int error) { devices[device].fault = error; }
int device_fault(int device) { return devices[device].fault; }

static Stream *default_stream(int device) {
    static pthread_mutex_t creating = PTHREAD_MUTEX_INITIALIZER;
    if (!device_has_context(device)) {
        pthread_mutex_lock(&creating);
        if (!device_has_context(device))
            devices[device].default_stream = stream_create(device, false);
        pthread_mutex_unlock(&creating);
    }
    return devices[device].default_stream;
}

void device_select(int device) {
    current_device = device;
    has_selected = true;
    default_stream(device);
}

void device_await_lock(int device) {
    pthread_mutex_lock(&devices[device].lock);
    pthread_mutex_unlock(&devices[device].lock);
}

void device_synchronize(int device) {
    for (Stream *stream = devices[device].streams; stream; stream = stream->next)
        mark_await(stream_mark(stream));
}

void device_synchronize_holding_lock(int device) {
    pthread_mutex_lock(&devices[device].lock);
    device_synchronize(device);
    pthread_mutex_unlock(&devices[device].lock);
}

/* Streams */

/* The caller holds the stream's mutex. */
static Work *take_work(Stream *stream) {
    while (!stream->first)
        pthread_cond_wait(&stream->has_work, &stream->mutex);
    Work *work = stream->first;
    while (stream->awaited <= stream->finished)
        if (pthread_cond_clockwait(&stream->has_work, &stream->mutex, CLOCK_MONOTONIC, &work->due))
            break;
    stream->first = work->next;
    return work;
}

static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&stream->mutex);
    for (;;) {
        Work *work = take_work(stream);
        pthread_mutex_unlock(&stream->mutex);
        work->run(work->data);
        free(work);
        pthread_mutex_lock(&stream->mutex);
        stream->finished++;
        pthread_cond_broadcast(&stream->has_progressed);
    }
    return NULL;
}

/* A stream is never freed, so a mark in it stays valid. */
Stream *stream_create(int device, bool blocking) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->device = device;
    stream->blocking = blocking;
    pthread_t thread;
    pthread_create(&thread, NULL, serve, stream);
    pthread_mutex_lock(&devices[device].lock);
    stream->next = devices[device].streams;
    devices[device].streams = stream;
    pthread_mutex_unlock(&devices[device].lock);
    return stream;
}

Stream *stream_from_handle(void *handle, int device) {
    enum { LEGACY = 1, PER_THREAD = 2 }; /* These are CUDA's names for its default streams. */
    static _Thread_local Stream *own[INSTALLED_DEVICES];
    if ((uintptr_t)handle > PER_THREAD)
        return handle;
    Stream *shared = default_stream(device);
    if ((uintptr_t)handle <= LEGACY)
        return shared;
    if (!own[device])
        own[device] = stream_create(device, true);
    return own[device];
}

int stream_device(const Stream *stream) { return stream->device; }
Mark stream_mark(Stream *stream) { return (Mark){stream, stream->queued}; }

static void append(Stream *stream, void (*run)(void *), const void *data, size_t size) {
    Work *work = malloc(sizeof *work + size);
    work->run = run;
    work->next = NULL;
    memcpy(work->data, data, size);
    clock_gettime(CLOCK_MONOTONIC, &work->due);
    work->due.tv_nsec += START_DELAY_NS;
    work->due.tv_sec += work->due.tv_nsec / SECOND_NS;
    work->due.tv_nsec %= SECOND_NS;

    device_await_lock(stream->device);
    pthread_mutex_lock(&stream->mutex);
    while (stream->queued - stream->finished >= QUEUE_LENGTH)
        pthread_cond_wait(&stream->has_progressed, &stream->mutex);
    if (stream->first) {
        stream->last->next = work;
    } else {
        stream->first = work;
        pthread_cond_signal(&stream->has_work);
    }
    stream->last = work;
    stream->queued++;
    pthread_mutex_unlock(&stream->mutex);
}

static void run_wait(void *mark) { mark_await(*(Mark *)mark); }

void stream_wait(Stream *stream, Mark mark) {
    if (mark.stream != stream && !mark_is_reached(mark))
        append(stream, run_wait, &mark, sizeof mark);
}

void stream_enqueue(Stream *stream, void (*run)(void *), const void *data, size_t size) {
    Device *device = &devices[stream->device];
    if (stream->blocking)
        stream_wait(stream, stream_mark(device->default_stream));
    if (stream == device->default_stream)
        for (Stream *other = device->streams; other; other = other->next)
            if (other->blocking)
                stream_wait(stream, stream_mark(other));
    append(stream, run, data, size);
}

bool mark_is_reached(Mark mark) { return !mark.stream || mark.stream->finished >= mark.position; }

void mark_await(Mark mark) {
    if (mark_is_reached(mark))
        return;
    Stream *stream = mark.stream;
    pthread_mutex_lock(&stream->mutex);
    if (stream->awaited < mark.position) {
        stream->awaited = mark.position;
        pthread_cond_signal(&stream->has_work);
    }
    while (!mark_is_reached(mark))
        pthread_cond_wait(&stream->has_progressed, &stream->mutex);
    pthread_mutex_unlock(&stream->mutex);
}

/* Memory */

typedef struct Allocation {
    char *start;
    size_t size;
    int owner;
    struct Allocation *next;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t allocations_mutex = PTHREAD_MUTEX_INITIALIZER;

void *memory_allocate(size_t size, int owner) {
    void *start;
    if (posix_memalign(&start, 512, size))
        return NULL;
    memset(start, RUBBISH, size);
    Allocation *allocation = malloc(sizeof *allocation);
    pthread_mutex_lock(&allocations_mutex);
    *allocation = (Allocation){start, size, owner, allocations};
    allocations = allocation;
    pthread_mutex_unlock(&allocations_mutex);
    return start;
}

void memory_free(void *start) {
    pthread_mutex_lock(&allocations_mutex);
    for (Allocation **link = &allocations; *link; link = &(*link)->next) {
        Allocation *allocation = *link;
        if (allocation->start == start) {
            *link = allocation->next;
            free(start);
            free(allocation);
            break;
        }
    }
    pthread_mutex_unlock(&allocations_mutex);
}

int memory_owner(const void *start, size_t size) {
    const char *first = start;
    int owner = PAGEABLE_MEMORY;
    pthread_mutex_lock(&allocations_mutex);
    for (Allocation *each = allocations; each; each = each->next) {
        if (each->start <= first && first + size <= each->start + each->size) {
            owner = each->owner;
            break;
        }
    }
    pthread_mutex_unlock(&allocations_mutex);
    return owner;
}
