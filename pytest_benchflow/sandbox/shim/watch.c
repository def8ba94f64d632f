/* Supervising a watched command, such as a verifier. Nothing that it started may outlive it, and the writes of
 * some files in one folder are counted. `Watched` in commands.py reads what is found. */
#include "shim.h"

enum { REALTIME = 0, MONOTONIC = 1, REALTIME_COARSE = 5, BOOTTIME = 7, TICK_NS = 10000000 };
enum { WEXITED = 4, WNOWAIT = 0x1000000, S_IWUSR = 0200 };
enum { IN_MODIFY = 2, IN_CLOSE_WRITE = 8, IN_MOVED_FROM = 0x40, IN_MOVED_TO = 0x80, IN_CREATE = 0x100 };
enum { IN_DELETE = 0x200, IN_Q_OVERFLOW = 0x4000, QUEUE_SIZE = 1 << 14 };
struct event { int watch; u32 mask, cookie, name_size; char name[]; };

static struct watched seen;
static char *folder, **names;
static int events, command, had_orphans, existed[WATCHED_FILES];
static long grace_ns;
static struct stat own_input, first_folder;

/* `args`: the folder, the milliseconds that readers of pipes get to finish, and WATCHED_FILES names.
 * Where the folder cannot be watched, no write is counted. */
void start_watch(char **args) {
    folder = args[0], grace_ns = number(args[1]) * 1000000, names = args + 2;
    proc_folder = open_at(AT_FDCWD, "/proc", O_DIRECTORY);
    sys(fstat, 0, &own_input), sys(fstatat, AT_FDCWD, folder, &first_folder);
    events = sys(inotify_init1, O_CLOEXEC | O_NONBLOCK);
    sys(inotify_add_watch, events, folder,
        IN_MODIFY | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE);
    seen.started_ns = clock_ns(REALTIME_COARSE);
}

/* Whether the command has a child that was there before a file last changed. Linux does not say who wrote,
 * so this misses a child that ends before we are woken, or that is under a tick old. */
static int child_predates(const char *name) {
    char path[PATH_MAX];
    struct stat file;
    long ticks = oldest_child_ticks(command);
    if (!ticks || sys(fstatat, AT_FDCWD, join(path, folder, "/", name), &file) < 0) return 0;
    long booted_ns = clock_ns(REALTIME) - clock_ns(BOOTTIME);
    return booted_ns + (ticks + 1) * TICK_NS <= file.ctime.sec * 1000000000 + file.ctime.nsec;
}

static void note_event(int index, u32 mask, int late) {
    struct writes *file = seen.files + index;
    if (mask & (IN_DELETE | IN_MOVED_FROM) || (mask & IN_MOVED_TO && existed[index])) file->replaced = 1;
    if (mask & (IN_CLOSE_WRITE | IN_MOVED_TO)) file->count++;
    if (mask & (IN_MODIFY | IN_MOVED_TO) || late) file->in_doubt = late;
    if (mask & IN_MODIFY && file->count && !file->by_child) file->by_child = child_predates(names[index]);
    existed[index] = 1;
}

/* Reads what has happened since the last call. `late` says that the command has ended. */
static void count_writes(int late) {
    static char buffer[1 << 16] __attribute__((aligned(8)));
    long size = sys(read, events, buffer, sizeof buffer);
    for (char *at = buffer; at < buffer + size; at += sizeof(struct event) + ((struct event *)at)->name_size) {
        struct event *event = (struct event *)at;
        for (int i = 0; i < WATCHED_FILES; i++)
            if (event->mask & IN_Q_OVERFLOW) seen.files[i].count += QUEUE_SIZE;
            else if (event->name_size && same(event->name, names[i])) note_event(i, event->mask, late);
    }
}

static void doubt_last_writes(void) {
    for (int i = 0; i < WATCHED_FILES; i++) seen.files[i].in_doubt = 1;
}

static void drain_writes(int late) {
    struct pollfd more = {events, POLLIN, 0};
    for (int round = 0; round < 64 && sys(ppoll, &more, 1, &(struct timespec){0}) > 0; round++) count_writes(late);
}

/* Whether a process is one of the programs that scripts pass their output through. */
static int is_filter(int pid) {
    const char *filters[] = {"tee\n", "cat\n", "sed\n", "awk\n", "grep\n", "ts\n"};
    char path[PATH_MAX], name[32];
    read_whole(proc_folder, join(path, decimal(pid), "/comm", ""), name, sizeof name);
    for (int i = 0; i < COUNT(filters); i++)
        if (same(name, filters[i])) return 1;
    return 0;
}

/* Reaps the orphans that have ended, and says whether any is left. */
static int has_children(void) {
    for (;;) {
        struct { int header[4], pid, rest[27]; } ended = {0};
        if (sys(waitid, 0, 0, &ended, WEXITED | WNOHANG | WNOWAIT) < 0) return 0;
        if (!ended.pid) return 1;
        had_orphans |= !grace_ns || !is_filter(ended.pid);
        sys(wait4, ended.pid);
    }
}

/* Whether a descriptor in a process's `fd` folder is the reading end of a pipe that the command made. */
static int is_pipe_to_read(int files, const char *name) {
    struct stat link, file;
    return sys(fstatat, files, name, &link, AT_SYMLINK_NOFOLLOW) == 0 && !(link.mode & S_IWUSR) &&
           sys(fstatat, files, name, &file) == 0 && IS(IFO, file.mode) && file.inode != own_input.inode;
}

/* Whether a process reads such a pipe, as the `tee` of `> >(tee log)` does. One that has only just been forked
 * is still moving the pipe to its input, so that is looked at last. */
static int reads_pipe(int pid) {
    static struct listing files;
    char path[PATH_MAX];
    struct stat input;
    int reads = 0;
    files = (struct listing){.fd = open_at(proc_folder, join(path, decimal(pid), "/fd", ""), O_DIRECTORY)};
    for (const char *name; !reads && (name = next_name(&files));) reads = is_pipe_to_read(files.fd, name);
    /* One that has closed its input may be about to exit, and one of another user's cannot be looked at. */
    reads = reads || is_pipe_to_read(files.fd, "0") || sys(fstatat, files.fd, "0", &input) < 0;
    sys(close, files.fd);
    return reads;
}

static void end_leftovers(int pid, int signals) {
    char discarded[1024];
    struct pollfd wake = {signals, POLLIN, 0};
    if (!has_children()) return;
    if (!grace_ns) sys(kill, -pid, SIGKILL), seen.outlived = 1;
    else seen.outlived = kill_descendants(reads_pipe) > 0;
    for (long deadline = clock_ns(MONOTONIC) + grace_ns; has_children() && clock_ns(MONOTONIC) < deadline;)
        sys(ppoll, &wake, 1, (&(struct timespec){0, 10000000})), sys(read, signals, discarded, sizeof discarded);
    /* The host asks the shim to kill whatever forks out of this. */
    if (has_children()) seen.outlived = 1, kill_descendants(0);
}

/* Waits for the command `pid` to end, ends what it left, and returns its status. */
int watch_to_end(int pid, struct watched *found) {
    u64 children = 1ul << (SIGCHLD - 1);
    char discarded[1024];
    int status = 0, signals = sys(signalfd4, -1, &children, sizeof children, O_CLOEXEC | O_NONBLOCK);
    struct pollfd wake[] = {{signals, POLLIN, 0}, {events, POLLIN, 0}};
    struct stat last_folder = {0};
    command = pid;
    for (long ended; (ended = sys(wait4, -1, &status, signals < 0 ? 0 : WNOHANG)) != pid;) {
        /* An orphan has ended. It may have made the last write so far, which is in the queue by now. */
        if (ended) drain_writes(0), doubt_last_writes();
        else sys(ppoll, wake, COUNT(wake)), sys(read, signals, discarded, sizeof discarded), count_writes(0);
    }
    if (grace_ns) drain_writes(0);
    end_leftovers(pid, signals);
    drain_writes(grace_ns != 0);
    if (seen.outlived || had_orphans) doubt_last_writes();
    sys(fstatat, AT_FDCWD, folder, &last_folder);
    for (int i = 0; i < WATCHED_FILES; i++) seen.files[i].replaced |= existed[i] && last_folder.inode != first_folder.inode;
    seen.ended_ns = clock_ns(REALTIME);
    *found = seen;
    return status;
}
