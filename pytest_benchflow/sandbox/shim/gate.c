/* The gate, a program that enforces a container's network policy.
 * It runs in the container's network namespace, but out of reach of its processes.
 *
 * It decides nothing and parses nothing. Over stdio it asks the host (docker/gate.py), which answers with a verdict,
 * firewall changes to send to the kernel, and data. The firewall sends name lookups here, and also connections to the
 * addresses that those lookups gave. Each gets a process.
 */
#include "shim.h"

enum { SYS_connect_to = BY_ARCH(42, 203), SYS_send_to = BY_ARCH(44, 206), SYS_receive_from = BY_ARCH(45, 207) };
enum { SYS_get_option = BY_ARCH(55, 209) };
enum { DATAGRAMS = 2, RAW_PACKETS = 3, NETLINK = 16, NETFILTER = 12, DONT_WAIT = 0x40, PEER_HUNG_UP = 0x2000 };
enum { ASK_HELLO = 'H', ASK_READY = 'K', ASK_QUERY = 'Q', ASK_REPLY = 'R', ASK_OPENING = 'C' };
enum { SAID_NO, SAID_YES, SAID_MORE };
enum { OWN_MARK = 0xBF10, PACKET_MAX = 4096, OPENING_MAX = 1 << 15, BATCH_MAX = 1 << 24 };

struct place { u16 family, port; u32 address; u64 zero; };

/* A pipe that holds one byte while no process is talking to the host. */
static int turn[2];
static char answer[PACKET_MAX];
static long answer_size;

static long sure(long result, const char *doing) {
    char line[PATH_MAX];
    if (result >= 0) return result;
    join(line, doing, ": error ", decimal(-result));
    write_all(2, line, strlen(line));
    quit(1);
}

static void hear(void *data, long size, long room) {
    if (size > room || read_all(0, data, size) != size) quit(0);
}

static long set_option(int fd, int level, int name, int value) {
    return sys(setsockopt, fd, level, name, &value, sizeof value);
}

/* The kernel has applied a batch, or queued its error, by the time that the write returns. */
static void change_firewall(long size) {
    static char batch[BATCH_MAX];
    int fd = sure(sys(socket, NETLINK, RAW_PACKETS, NETFILTER), "opening netfilter"), error[8];
    hear(batch, size, sizeof batch);
    if (set_option(fd, 1, 32 /* SO_SNDBUFFORCE */, size + 4096)) set_option(fd, 1, 7 /* SO_SNDBUF */, size + 4096);
    sure(sys(write, fd, batch, size), "sending rules");
    long got = sys(receive_from, fd, error, sizeof error, DONT_WAIT);
    if (got != -EAGAIN) sure(got < 0 ? got : error[4], "applying rules");
    sys(close, fd);
}

static int ask(u32 kind, const void *question, u32 size) {
    u32 head[3] = {kind, size};
    char token;
    read_all(turn[0], &token, 1);
    if (write_all(1, head, 8) || write_all(1, question, size)) quit(0);
    hear(head, sizeof head, sizeof head);
    if (head[1]) change_firewall(head[1]);
    hear(answer, answer_size = head[2], sizeof answer);
    write_all(turn[1], &token, 1);
    return head[0];
}

static int dial(int type, struct place *to) {
    int fd = sys(socket, AF_INET, type);
    return fd < 0 || set_option(fd, 1, 36 /* SO_MARK */, OWN_MARK) || sys(connect_to, fd, to, sizeof *to) ? -1 : fd;
}

/* Yes comes with the answer, and more with the resolvers to try in turn. */
static NORETURN void look_up(int names, const char *query, long size, struct place *from) {
    char reply[PACKET_MAX];
    u32 resolvers[PACKET_MAX / 4];
    int verdict = ask(ASK_QUERY, query, size);
    memcpy(resolvers, answer, answer_size);
    for (long next = 0, count = answer_size / 4; verdict == SAID_MORE && next < count; next++) {
        struct place to = {AF_INET, 53 << 8, resolvers[next], 0};
        struct pollfd resolver = {dial(DATAGRAMS, &to), POLLIN, 0};
        struct timespec patience = {next + 1 < count ? 2 : 10, 0};
        if (write_all(resolver.fd, query, size) || sys(ppoll, &resolver, 1, &patience) <= 0) continue;
        long got = sys(read, resolver.fd, reply, sizeof reply);
        if (got > 0) verdict = ask(ASK_REPLY, reply, got);
    }
    if (verdict == SAID_YES) sys(send_to, names, answer, answer_size, 0, from, sizeof *from);
    quit(0);
}

static NORETURN void pass_on(int from, int to) {
    static char data[CHUNK];
    long got;
    set_option(to, 6, 1 /* TCP_NODELAY */, 1);
    while ((got = sys(read, from, data, sizeof data)) > 0 && !write_all(to, data, got)) {}
    sys(shutdown, to, got ? 2 /* both ways */ : 1 /* sending */);
    quit(0);
}

/* The server may speak first. Nothing goes to it until the host has seen enough to know which name it is for. */
static NORETURN void carry(int client) {
    static char opening[OPENING_MAX];
    struct place to;
    int length = sizeof to, verdict = SAID_MORE;
    if (sys(get_option, client, 0, 80 /* SO_ORIGINAL_DST */, &to, &length) || (to.address & 0xff) == 127) quit(0);
    long server = dial(SOCK_STREAM, &to), child = server < 0 ? -1 : fork_process(), size = 0, got;
    if (child < 0) quit(0);
    if (child == 0) pass_on(server, client);
    while (verdict == SAID_MORE && (got = sys(read, client, opening + size, sizeof opening - size)) > 0)
        verdict = ask(ASK_OPENING, opening, size += got);
    if (!size || (verdict == SAID_YES && !write_all(server, opening, size))) pass_on(client, server);
    sys(shutdown, server, 2);
    quit(0);
}

static int open_on_loopback(int type, u16 *port) {
    struct place at = {AF_INET, 0, 0x0100007f, 0};
    int fd = sure(sys(socket, AF_INET, type | O_NONBLOCK), "opening a socket"), length = sizeof at;
    sure(sys(bind, fd, &at, length), "binding a socket");
    sys(getsockname, fd, &at, &length);
    if (type == SOCK_STREAM) sys(listen, fd, 1024);
    *port = at.port;
    return fd;
}

void gate(char **args) {
    static struct { u16 ports[2]; char resolvers[PACKET_MAX]; } hello;
    u64 ignore[4] = {1};
    int connections = open_on_loopback(SOCK_STREAM, hello.ports), names = open_on_loopback(DATAGRAMS, hello.ports + 1);
    long size = read_whole(AT_FDCWD, "/etc/resolv.conf", hello.resolvers, sizeof hello.resolvers);
    sys(rt_sigaction, SIGCHLD, ignore, 0, 8);
    sys(rt_sigaction, 13 /* SIGPIPE */, ignore, 0, 8);
    sure(sys(pipe2, turn), "making a pipe");
    write_all(turn[1], "", 1);
    ask(ASK_HELLO, &hello, sizeof hello.ports + size);
    ask(ASK_READY, "", 0);
    for (;;) {
        struct pollfd ready[] = {{0, PEER_HUNG_UP, 0}, {connections, POLLIN, 0}, {names, POLLIN, 0}};
        struct place from;
        char query[PACKET_MAX];
        int length = sizeof from;
        if (sys(ppoll, ready, COUNT(ready)) > 0 && ready[0].revents) quit(0);
        int client = sys(accept4, connections);
        if (client >= 0 && fork_process() == 0) carry(client);
        close_fd(&client);
        size = sys(receive_from, names, query, sizeof query, 0, &from, &length);
        if (size > 0 && fork_process() == 0) look_up(names, query, size, &from);
    }
}
