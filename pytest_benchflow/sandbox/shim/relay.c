/* Listening on a port of the sandbox's loopback, and turning each connection into a stream to the host. */
#include "shim.h"

enum { MAX_CONNECTIONS = 512, F_DUPFD_CLOEXEC = 1030, IPPROTO_TCP = 6, TCP_NODELAY = 1 };
struct address { u16 family; u8 port[2], host[4], pad[8]; };

/* Returns the port. */
long start_listener(u32 id) {
    struct address address = {AF_INET, {0, 0}, {127, 0, 0, 1}, {0}};
    int size = sizeof address, fd = sys(socket, AF_INET, SOCK_STREAM | O_CLOEXEC | O_NONBLOCK);
    long result = fd < 0 ? fd : sys(bind, fd, &address, size) ?: sys(listen, fd, MAX_CONNECTIONS);
    struct stream *stream = result < 0 ? 0 : new_stream(id, LISTENER);
    if (!stream) return close_fd(&fd), result ?: -EMFILE;
    stream->output[0] = fd;
    sys(getsockname, fd, &address, &size);
    return address.port[0] << 8 | address.port[1];
}

void accept_connection(struct stream *listener) {
    static u32 serial;
    int fd = sys(accept4, listener->output[0], 0, 0, O_CLOEXEC | O_NONBLOCK), open = 0, yes = 1;
    if (fd < 0) return;
    for (int i = 0; i < stream_count; i++) open += streams[i].kind == CONNECTION;
    /* The host numbers its streams from 1, and leaves the upper half to us. */
    struct stream *stream = open < MAX_CONNECTIONS && !host_gone ? new_stream(serial++ | 1u << 31, CONNECTION) : 0;
    if (!stream) return close_fd(&fd);
    sys(setsockopt, fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    stream->output[0] = fd;
    stream->input = sys(fcntl, fd, F_DUPFD_CLOEXEC, 3);
    send_number(stream->id, CONNECT, listener->id);
}
