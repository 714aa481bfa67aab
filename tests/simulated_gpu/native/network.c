#include "network.h"

#include <errno.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { RETRY_US = 1000, ABORT_POLL_MS = 2 };

/* The address is abstract, so it leaves no file behind. */
static struct sockaddr_un address_of(const char *name, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", name, rank);
    return address;
}

void network_open(Network *network, const char *name, int rank, int size) {
    struct sockaddr_un own = address_of(name, rank);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bind(listener, (struct sockaddr *)&own, sizeof own);
    listen(listener, MAX_RANKS);
    for (int peer = 0; peer < size; peer++) {
        struct sockaddr_un address = address_of(name, peer);
        network->to[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        while (connect(network->to[peer], (struct sockaddr *)&address, sizeof address))
            usleep(RETRY_US);
        send(network->to[peer], &rank, sizeof rank, MSG_NOSIGNAL);
    }
    for (int accepted = 0; accepted < size;) {
        int peer, connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (TEMP_FAILURE_RETRY(recv(connection, &peer, sizeof peer, MSG_WAITALL)) == sizeof peer) {
            network->from[peer] = connection;
            accepted++;
        }
    }
    close(listener);
}

void network_close(Network *network, int size) {
    for (int peer = 0; peer < size; peer++) {
        close(network->to[peer]);
        close(network->from[peer]);
    }
}

/* A message is its length and then its bytes. `moved` counts both. */
typedef struct {
    uint64_t length;
    size_t moved;
    bool stuck;
} Progress;

static int socket_of(const Network *network, const Transfer *transfer) {
    return transfer->sending ? network->to[transfer->peer] : network->from[transfer->peer];
}

/* This moves what it can without blocking, and returns true once the transfer is complete. */
static bool advance(const Network *network, const Transfer *transfer, Progress *progress) {
    const size_t header = sizeof progress->length;
    while (!progress->stuck && progress->moved < header + transfer->size) {
        char *next = (char *)&progress->length + progress->moved;
        size_t left = header - progress->moved;
        if (progress->moved >= header) {
            next = (char *)transfer->buffer + (progress->moved - header);
            left = header + transfer->size - progress->moved;
        }
        ssize_t count;
        if (transfer->sending)
            count = send(socket_of(network, transfer), next, left, MSG_DONTWAIT | MSG_NOSIGNAL);
        else
            count = recv(socket_of(network, transfer), next, left, MSG_DONTWAIT);
        if (count < 0 && errno == EAGAIN)
            return false;
        if (count > 0)
            progress->moved += count;
        bool wrong_length = progress->moved == header && progress->length != transfer->size;
        progress->stuck = count <= 0 || wrong_length;
    }
    return !progress->stuck;
}

static bool is_listed(const struct pollfd *sockets, int count, int descriptor) {
    for (int index = 0; index < count; index++)
        if (sockets[index].fd == descriptor)
            return true;
    return false;
}

bool network_transfer(Network *network, const Transfer *transfers, int count) {
    Progress progress[count];
    for (int index = 0; index < count; index++)
        progress[index] = (Progress){.length = transfers[index].size};
    while (!network->aborted) {
        struct pollfd waiting[count];
        int waiting_count = 0;
        bool stuck = false;
        for (int index = 0; index < count; index++) {
            const Transfer *transfer = &transfers[index];
            int descriptor = socket_of(network, transfer);
            /* Transfers that share a socket go one after the other. */
            if (is_listed(waiting, waiting_count, descriptor))
                continue;
            if (!advance(network, transfer, &progress[index])) {
                short event = transfer->sending ? POLLOUT : POLLIN;
                waiting[waiting_count++] = (struct pollfd){descriptor, event};
                stuck |= progress[index].stuck;
            }
        }
        if (waiting_count == 0)
            return true;
        if (stuck)
            usleep(RETRY_US); /* A closed socket would make poll return at once. */
        else
            poll(waiting, waiting_count, ABORT_POLL_MS);
    }
    return false;
}
