/* The program's entry point, and the few functions that a C library would otherwise give. */
#include "shim.h"

char **environment;

#ifdef __x86_64__
__asm__(".text\n.globl _start\n_start: xor %ebp, %ebp\n mov %rsp, %rdi\n and $-16, %rsp\n call begin\n"
        ".globl system_call\nsystem_call: mov %rdi, %rax\n mov %rsi, %rdi\n mov %rdx, %rsi\n mov %rcx, %rdx\n"
        " mov %r8, %r10\n mov %r9, %r8\n mov 8(%rsp), %r9\n syscall\n ret\n");
#else
__asm__(".text\n.globl _start\n_start: mov x29, 0\n mov x0, sp\n bl begin\n"
        ".globl system_call\nsystem_call: mov x8, x0\n mov x0, x1\n mov x1, x2\n mov x2, x3\n mov x3, x4\n"
        " mov x4, x5\n mov x5, x6\n svc 0\n ret\n");
#endif

__attribute__((used)) NORETURN void begin(long *stack) {
    char **argv = (char **)(stack + 1);
    const char *mode = stack[0] > 1 ? argv[1] : "";
    environment = argv + stack[0] + 1;
    if (same(mode, "launch")) launch(argv + 2);
    if (same(mode, "enter")) enter(argv + 2);
    if (same(mode, "gate")) gate(argv + 2);
    confined = same(mode, "confine");
    if (confined || same(mode, "serve")) serve();
    quit(2);
}

void *memcpy(void *to, const void *from, u64 size) {
    for (u64 i = 0; i < size; i++) ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, u64 size) {
    for (u64 i = 0; i < size; i++) ((char *)to)[i] = byte;
    return to;
}

u64 strlen(const char *text) {
    u64 size = 0;
    while (text[size]) size++;
    return size;
}

/* The rest of `text`, or null if it does not start with `prefix`. */
const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return 0;
    return text;
}

int same(const char *a, const char *b) {
    const char *rest = after(a, b);
    return rest && !*rest;
}

long number(const char *text) {
    u64 value = 0;
    while (*text >= '0' && *text <= '9') value = value * 10 + (*text++ - '0');
    return value;
}

/* Valid until the next call. */
const char *decimal(u64 value) {
    static char digits[24];
    char *at = digits + sizeof digits - 1;
    do *--at = '0' + value % 10;
    while (value /= 10);
    return at;
}

/* `path` has PATH_MAX bytes. What would not fit gives the empty path, which names nothing. */
char *join(char *path, const char *a, const char *b, const char *c) {
    u64 i = strlen(a), j = strlen(b), k = strlen(c);
    if (i + j + k >= PATH_MAX) return *path = 0, path;
    memcpy(path, a, i), memcpy(path + i, b, j), memcpy(path + i + j, c, k + 1);
    return path;
}

long open_at(int folder, const char *name, int flags) { return sys(openat, folder, name, flags | O_CLOEXEC, 0600); }

/* The start of a file, with a NUL after it. */
long read_whole(int folder, const char *name, char *buffer, long size) {
    long fd = open_at(folder, name, O_RDONLY), got = 0;
    if (fd >= 0) got = read_all(fd, buffer, size - 1), sys(close, fd);
    buffer[got] = 0;
    return got;
}

long read_all(int fd, void *data, long size) {
    long done = 0, got;
    while (done < size && (got = sys(read, fd, (char *)data + done, size - done)) > 0) done += got;
    return done;
}

long write_all(int fd, const void *data, long size) {
    for (long done = 0; done < size;) {
        long wrote = sys(write, fd, (const char *)data + done, size - done);
        struct pollfd room = {fd, POLLOUT, 0};
        if (wrote == -EAGAIN) sys(ppoll, &room, 1);
        else if (wrote < 0) return wrote;
        else done += wrote;
    }
    return 0;
}

void close_fd(int *fd) {
    if (*fd >= 0) sys(close, *fd);
    *fd = -1;
}

void close_from(int first) {
    static struct listing open_files;
    if (sys(close_range, first, ~0u) == 0) return;
    open_files = (struct listing){.fd = open_at(AT_FDCWD, "/proc/self/fd", O_DIRECTORY)};
    for (const char *name; (name = next_name(&open_files));)
        if (number(name) >= first && number(name) != open_files.fd) sys(close, number(name));
    sys(close, open_files.fd);
}

long clock_ns(int clock) {
    struct timespec now = {0, 0};
    sys(clock_gettime, clock, &now);
    return now.sec * 1000000000 + now.nsec;
}

long fork_process(void) { return sys(clone, SIGCHLD); }

int exit_code(int status) { return status & 0x7f ? 128 + (status & 0x7f) : status >> 8 & 0xff; }

void quit(int code) {
    for (;;) sys(exit_group, code);
}

/* A failure ends this process with the error's number as its code, and `subject` on stderr. */
long must(long result, const char *subject) {
    if (result >= 0) return result;
    write_all(2, subject, strlen(subject));
    quit(-result);
}

/* The next name in a folder, but for the two dots. Null at the end. */
const char *next_name(struct listing *listing) {
    for (;;) {
        if (listing->at >= listing->size) {
            listing->at = 0;
            listing->size = sys(getdents64, listing->fd, listing->buffer, sizeof listing->buffer);
            if (listing->size <= 0) return 0;
        }
        struct dirent *entry = (struct dirent *)(listing->buffer + listing->at);
        listing->at += entry->length;
        if (!same(entry->name, ".") && !same(entry->name, "..")) return entry->name;
    }
}
