/* Moving a command's or a connection's bytes to and from the host. A window limits each direction. */
#include "shim.h"

/* How long output may trail a command's exit, as that of `cmd > >(tee log)` does. */
enum { LINGER_NS = 100000000, MONOTONIC = 1, SHUT_WR = 1 };

struct stream streams[MAX_STREAMS];
int stream_count;

struct stream *new_stream(u32 id, enum stream_kind kind) {
    struct stream *stream = streams;
    while (stream < streams + stream_count && stream->kind) stream++;
    if (stream == streams + MAX_STREAMS) return 0;
    if (stream == streams + stream_count) stream_count++;
    *stream = (struct stream){kind, id, -1, {-1, -1}, -1, .credit = WINDOW};
    return stream;
}

struct stream *find_stream(u32 id) {
    for (struct stream *stream = streams; stream < streams + stream_count; stream++)
        if (stream->kind && stream->id == id) return stream;
    return 0;
}

static void close_input(struct stream *stream) {
    if (stream->kind == CONNECTION && stream->input >= 0) sys(shutdown, stream->input, SHUT_WR);
    close_fd(&stream->input);
    if (stream->pending) sys(munmap, stream->pending, WINDOW);
    if (stream->pending_size) send_number(stream->id, CREDIT, stream->pending_size);
    stream->pending = 0, stream->pending_size = 0;
}

/* Input that nothing will read is thrown away, and its credit returned. */
void queue_input(struct stream *stream, const char *data, long size) {
    if (stream->input >= 0 && !stream->pending) {
        long ring = sys(mmap, 0, WINDOW, 3 /* read, write */, 0x22 /* private, anonymous */, -1);
        if (ring < 0) close_input(stream);
        else stream->pending = (char *)ring;
    }
    if (stream->input < 0) return send_number(stream->id, CREDIT, size);
    if (stream->pending_size + size > WINDOW) quit(E2BIG);
    if (!stream->pending_size) stream->pending_at = 0;
    long end = (stream->pending_at + stream->pending_size) % WINDOW, first = MIN(size, WINDOW - end);
    memcpy(stream->pending + end, data, first);
    memcpy(stream->pending, data + first, size - first);
    stream->pending_size += size;
    pump_input(stream);
}

void pump_input(struct stream *stream) {
    if (stream->pending_size) {
        long size = MIN(stream->pending_size, WINDOW - stream->pending_at);
        long wrote = sys(write, stream->input, stream->pending + stream->pending_at, size);
        if (wrote == -EAGAIN) return;
        if (wrote < 0) return close_input(stream);
        stream->pending_at = (stream->pending_at + wrote) % WINDOW;
        stream->pending_size -= wrote;
        send_number(stream->id, CREDIT, wrote);
    }
    if (stream->input_ends && !stream->pending_size) close_input(stream);
}

/* A finished stream is still drained, so that a daemon which kept its pipes neither blocks nor dies. */
long pump_output(struct stream *stream, int which, long limit) {
    static char chunk[CHUNK];
    if (stream->finished) limit = CHUNK;
    if (limit <= 0) return 0;
    long got = sys(read, stream->output[which], chunk, MIN(limit, CHUNK));
    if (got == -EAGAIN) return 0;
    if (got <= 0) return close_fd(&stream->output[which]), 0;
    if (stream->finished) return got;
    stream->credit -= got + FRAME_COST;
    send_frame(stream->id, which ? ERRORS : OUTPUT, chunk, got);
    return got;
}

void drop_stream(struct stream *stream) {
    stream->finished = stream->input_ends = 1;
    /* A connection still delivers what the host had sent. */
    if (stream->kind == JOB || !stream->pending_size) close_input(stream);
    if (stream->kind != JOB) close_fd(&stream->output[0]);
    else if (!stream->supervisor && !stream->exited_ns && stream->pid) sys(kill, stream->pid, SIGKILL);
}

static void flush_pipes(struct stream *stream) {
    for (int which = 0; which < 2; which++) {
        int waiting = 0;
        long got = 1;
        sys(ioctl, stream->output[which], FIONREAD, &waiting);
        for (waiting = MIN(waiting, WINDOW); waiting > 0 && got; waiting -= got)
            got = pump_output(stream, which, waiting);
    }
}

int holds_output(struct stream *stream) {
    long started_ns = stream->operation_started_ns;
    return started_ns && !stream->exited_ns && clock_ns(MONOTONIC) - started_ns < HOLD_NS;
}

/* Tells the host of an end, and frees what is spent. True while the stream waits on the clock. */
int settle_stream(struct stream *stream) {
    int silent = stream->output[0] < 0 && stream->output[1] < 0;
    if (!stream->finished && (stream->kind == JOB ? stream->exited_ns != 0 : silent)) {
        /* A file operation has no children whose output could trail. */
        if (!silent && !stream->operation_started_ns && clock_ns(MONOTONIC) - stream->exited_ns < LINGER_NS) return 1;
        flush_pipes(stream);
        if (stream->kind == JOB) close_input(stream);
        send_number(stream->id, EXIT, stream->code);
        stream->finished = 1;
    }
    int running = stream->kind == JOB && (!stream->exited_ns || stream->supervisor || stream->report >= 0);
    if (stream->finished && silent && stream->input < 0 && !running) stream->kind = UNUSED;
    return 0;
}
