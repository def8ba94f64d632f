/* The shim's main loop, which carries every stream over stdin and stdout. A request is a list of NUL-terminated words. */
#include "shim.h"

enum { MAX_REQUEST = 4 << 20, MAX_WORDS = 1 << 16, REALTIME_COARSE = 5 };
struct frame { u32 id, kind, size; };

int host_gone;
static int kept;

/* The frames of one round of the loop, which go in one write: each write wakes the engine, and then the host. */
static char outgoing[sizeof(struct frame) + CHUNK];
static long outgoing_size;

/* The host always reads, since each stream is held to its credit. So this may block. */
static void flush_frames(void) {
    if (!host_gone && write_all(1, outgoing, outgoing_size) < 0) host_gone = 1;
    outgoing_size = 0;
}

void send_frame(u32 id, enum frame_kind kind, const void *data, long size) {
    struct frame header = {id, kind, size};
    if (outgoing_size + sizeof header + size > sizeof outgoing) flush_frames();
    memcpy(outgoing + outgoing_size, &header, sizeof header);
    memcpy(outgoing + outgoing_size + sizeof header, data, size);
    outgoing_size += sizeof header + size;
}

void send_number(u32 id, enum frame_kind kind, int value) { send_frame(id, kind, &value, sizeof value); }

void send_text(u32 id, const char *text) { send_frame(id, OUTPUT, text, MIN(strlen(text) + 1, CHUNK)); }

static long greet(u32 id) {
    send_text(id, decimal(sys(getpid)));
    send_text(id, decimal(sys(getuid)));
    send_text(id, decimal(allowed_capabilities));
    send_text(id, decimal(confined));
    for (char **variable = environment; *variable; variable++) send_text(id, *variable);
    return 0;
}

/* What must work in a sandbox that can fork no more is answered here. The rest become jobs. */
static void answer(u32 id, char *data, long size) {
    static char *words[MAX_WORDS + 1];
    long count = 0, result, at = 0;
    for (; at < size && count < MAX_WORDS; at += strlen(data + at) + 1) words[count++] = data + at;
    words[count] = 0;
    if (!count || at < size) result = -E2BIG;
    else if (same(words[0], "hello")) result = greet(id);
    else if (same(words[0], "clock")) result = 0, send_text(id, decimal(clock_ns(REALTIME_COARSE)));
    else if (same(words[0], "keep")) result = 0, kept = 1;
    else if (same(words[0], "processes")) result = list_processes(id);
    else if (same(words[0], "alone")) result = is_alone();
    else if (same(words[0], "kill")) result = kill_pids(number(words[1]), number(words[2]), words + 3);
    else if (same(words[0], "kill-job")) result = kill_job(find_stream(number(words[1])), number(words[2]));
    else if (same(words[0], "open-view")) result = open_view(number(words[1]), words + 2);
    else if (same(words[0], "close-view")) result = close_view(number(words[1]), words + 2);
    else if (same(words[0], "listen")) result = start_listener(id);
    else if ((result = start_job(id, words)) == 0) return;
    send_number(id, EXIT, result);
}

static void handle(struct frame *frame, char *data) {
    struct stream *stream = find_stream(frame->id);
    if (frame->kind == REQUEST) answer(frame->id, data, frame->size);
    else if (!stream) return;
    else if (frame->kind == INPUT) queue_input(stream, data, frame->size);
    else if (frame->kind == INPUT_END) stream->input_ends = 1, pump_input(stream);
    else if (frame->kind == CREDIT) stream->credit += *(int *)data;
    else if (frame->kind == DROP) drop_stream(stream);
}

static void read_host(void) {
    static struct { struct frame header; char data[MAX_REQUEST]; } in;
    static long have;
    long want = sizeof in.header + (have < (long)sizeof in.header ? 0 : in.header.size);
    long got = sys(read, 0, (char *)&in + have, want - have);
    if (got == -EAGAIN) return;
    if (got <= 0) host_gone = 1;
    if (got <= 0 || (have += got) < (long)sizeof in.header) return;
    if (in.header.size > MAX_REQUEST) quit(E2BIG);
    if (have == (long)sizeof in.header + in.header.size) have = 0, handle(&in.header, in.data);
}

static int prepare(void) {
    u64 all = ~0ul, children = 1ul << (SIGCHLD - 1), default_action[4] = {0};
    sys(prctl, PR_SET_DUMPABLE, 0);
    sys(prctl, PR_SET_CHILD_SUBREAPER, 1);
    sys(rt_sigprocmask, SIG_SETMASK, &all, 0, sizeof all);
    for (int signal = 1; signal <= 64; signal++) sys(rt_sigaction, signal, default_action, 0, sizeof all);
    sys(umask, 022);
    close_from(3);
    sys(prlimit64, 0, RLIMIT_NOFILE, 0, &file_limit);
    sys(prlimit64, 0, RLIMIT_NOFILE, (&(struct rlimit){file_limit.hard, file_limit.hard}));
    if (!confined) {
        allowed_capabilities = 0;
        for (int bit = 0; bit < 63; bit++) allowed_capabilities |= (u64)(sys(prctl, PR_CAPBSET_READ, bit) == 1) << bit;
    }
    proc_folder = must(open_at(AT_FDCWD, "/proc", O_DIRECTORY), "/proc");
    return must(sys(signalfd4, -1, &children, sizeof children, O_CLOEXEC | O_NONBLOCK), "signalfd");
}

static struct pollfd watched[2 + 4 * MAX_STREAMS];
static struct stream *watchers[COUNT(watched)];
static int watched_count;

static void watch(struct stream *stream, int fd, int events) {
    if (fd < 0) return;
    watchers[watched_count] = stream;
    watched[watched_count++] = (struct pollfd){fd, events, 0};
}

static void wait_for_events(int signals) {
    int lingering = 0, holding = 0;
    watched_count = 0;
    for (struct stream *stream = streams; stream < streams + stream_count; stream++) {
        if (stream->kind) lingering |= settle_stream(stream);
        if (!stream->kind) continue;
        if (stream->pending_size) watch(stream, stream->input, POLLOUT);
        if (holds_output(stream)) {
            holding = 1;
            continue;
        }
        for (int which = 0; which < 2; which++)
            if (stream->credit > 0 || stream->finished) watch(stream, stream->output[which], POLLIN);
        watch(stream, stream->report, POLLIN);
    }
    watch(0, signals, POLLIN);
    watch(0, host_gone ? -1 : 0, POLLIN);
    flush_frames();
    struct timespec soon = {0, holding ? HOLD_NS : 20000000};
    sys(ppoll, watched, watched_count, holding || lingering || (host_gone && !kept) ? &soon : 0);
}

void serve(void) {
    int signals = prepare();
    char discarded[1024];
    while (!host_gone || kept) {
        wait_for_events(signals);
        for (int i = 0; i < watched_count; i++) {
            struct stream *stream = watchers[i];
            int fd = watched[i].fd;
            if (!watched[i].revents) continue;
            if (fd == signals) sys(read, signals, discarded, sizeof discarded), reap();
            else if (!stream) read_host();
            else if (stream->kind == LISTENER) accept_connection(stream);
            else if (fd == stream->report) read_report(stream);
            else if (watched[i].events == POLLOUT) pump_input(stream);
            else if (fd == stream->output[0]) pump_output(stream, 0, stream->credit);
            else if (fd == stream->output[1]) pump_output(stream, 1, stream->credit);
        }
        for (int i = 0; host_gone && i < stream_count; i++) streams[i].finished = 1;
    }
    /* The end of process 1 ends the others. Any other shim must end its own. */
    for (int i = 0; sys(getpid) != 1 && i < stream_count; i++)
        if (streams[i].kind == JOB && !streams[i].exited_ns) kill_job(streams + i, 1);
    quit(0);
}
