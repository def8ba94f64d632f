/* Listing the sandbox's processes, and killing trees of them. Nothing here forks, so it works in a fork bomb. */
#include "shim.h"

enum { MAX_PID = 1 << 22, MONOTONIC = 1, FREEZE_ROUNDS = 50, KILL_SECONDS = 30 };
enum mark { CLEAR, SPARED, FOUND, STOPPED };
struct process { int pid, parent, group, alive; u64 started; };

int proc_folder;
static struct process table[1 << 17];
static long table_size;
static u8 marks[MAX_PID] __attribute__((aligned(8)));

static const char *skip_fields(const char *text, int count) {
    while (count && *text) count -= *text++ == ' ';
    return text;
}

static long read_proc(int pid, const char *file, char *buffer, long size) {
    char path[PATH_MAX];
    return read_whole(proc_folder, join(path, decimal(pid), "/", file), buffer, size);
}

static void load_table(void) {
    static struct listing pids;
    char line[1024];
    pids = (struct listing){.fd = open_at(proc_folder, ".", O_DIRECTORY)};
    table_size = 0;
    for (const char *name; table_size < COUNT(table) && (name = next_name(&pids));) {
        long size = number(name) ? read_proc(number(name), "stat", line, sizeof line) : 0;
        while (size && line[size] != ')') size--;
        if (!size) continue;
        const char *fields = line + size + 2;
        /* A process whose first thread has ended looks like a zombie while the others run. */
        int alive = (*fields != 'Z' && *fields != 'X') || number(skip_fields(fields, 17)) > 1;
        table[table_size++] = (struct process){number(name), number(skip_fields(fields, 1)),
                                               number(skip_fields(fields, 2)), alive, number(skip_fields(fields, 19))};
    }
    sys(close, pids.fd);
}

static struct stream *owner_of(int pid) {
    for (struct stream *stream = streams; stream < streams + stream_count; stream++)
        if (stream->kind == JOB && pid == (stream->supervisor ?: stream->exited_ns ? -1 : stream->pid)) return stream;
    return 0;
}

static long status_number(const char *status, const char *key) {
    for (; *status; status++)
        if (after(status, key)) return number(after(status, key));
    return 0;
}

/* A process's pipes, sockets and terminals, each as "FD=TARGET ". Returns whether there was a socket.
 * Without CAP_SYS_PTRACE, a process's descriptors show only to its own user. */
static int send_streams(u32 id, int pid, long uid, long gid) {
    static struct listing files;
    char path[PATH_MAX], target[64];
    int has_socket = 0;
    for (int as_user = 0, seen = 0; as_user <= (uid || gid) && !seen; as_user++) {
        if (as_user) sys(setfsgid, gid), sys(setfsuid, uid);
        files = (struct listing){.fd = open_at(proc_folder, join(path, decimal(pid), "/fd", ""), O_DIRECTORY)};
        for (const char *name; seen < 1024 && (name = next_name(&files));) {
            long size = sys(readlinkat, files.fd, name, target, sizeof target - 1);
            if (size < 0) continue;
            target[size] = 0, seen++;
            if (!after(target, "socket:[") && !after(target, "pipe:[") && !after(target, "/dev/pt")) continue;
            has_socket |= after(target, "socket:[") != 0;
            size = strlen(join(path, name, "=", target));
            path[size] = ' ';
            send_frame(id, OUTPUT, path, size + 1);
        }
        sys(close, files.fd);
        if (as_user) sys(setfsuid, 0), sys(setfsgid, 0), sys(prctl, PR_SET_DUMPABLE, 0);
    }
    send_text(id, "");
    return has_socket;
}

/* Eight words a process on stdout, and on stderr the lines of the TCP tables that are listeners'. */
long list_processes(u32 id) {
    static char text[1 << 22];
    int may_listen = 0;
    reap(), load_table();
    for (struct process *process = table; process < table + table_size; process++) {
        if (!process->alive || !read_proc(process->pid, "status", text, 4096)) continue;
        long uid = status_number(text, "\nUid:\t"), gid = status_number(text, "\nGid:\t");
        struct stream *owner = owner_of(process->pid);
        /* The job that a process heads, doubled, plus one if the process is only its supervisor. */
        u64 job = owner ? owner->id * 2ul + (owner->supervisor != 0) : 0;
        u64 numbers[] = {process->pid, process->parent, uid, process->started, job};
        for (int i = 0; i < COUNT(numbers); i++) send_text(id, decimal(numbers[i]));
        read_proc(process->pid, "comm", text, 64), send_text(id, text);
        long size = read_proc(process->pid, "cmdline", text, 1024);
        for (long i = 0; i < size; i++) text[i] = text[i] ?: 0x1f;
        send_text(id, text);
        may_listen |= send_streams(id, process->pid, uid, gid) && process->pid != sys(getpid);
    }
    /* To list even no connection, the kernel walks the whole machine's table of them, which takes milliseconds. */
    for (int version = 0; may_listen && version < 2; version++) {
        long size = read_whole(proc_folder, version ? "self/net/tcp6" : "self/net/tcp", text, sizeof text);
        for (long start = 0, end = 0, listens = 0; end < size; end++) {
            listens |= after(text + end, " 0A ") != 0;
            if (text[end] != '\n') continue;
            if (listens) send_frame(id, ERRORS, text + start, MIN(end + 1 - start, CHUNK));
            start = end + 1, listens = 0;
        }
    }
    return 0;
}

/* Unlike a listing, this cannot miss a process that keeps forking and exiting. A supervisor outlives its command
 * by a moment, which is waited for. */
long is_alone(void) {
    for (int attempt = 0; attempt < 20 && sys(getpid) == 1; attempt++) {
        reap();
        if (sys(kill, -1, 0) == -ESRCH) return 1;
        sys(ppoll, 0, 0, (&(struct timespec){0, 1000000}));
    }
    return 0;
}

static void mark_descendants(void) {
    for (int grew = 1; grew--;)
        for (struct process *process = table; process < table + table_size; process++)
            if (!marks[process->pid] && marks[process->parent]) marks[process->pid] = FOUND, grew = 1;
}

/* When the first of a process's children started, in ticks since boot. 0 where it has none. */
long oldest_child_ticks(int pid) {
    char path[PATH_MAX], line[1024];
    read_proc(pid, join(path, "task/", decimal(pid), "/children"), line, sizeof line);
    long size = number(line) ? read_proc(number(line), "stat", line, sizeof line) : 0;
    while (size && line[size] != ')') size--;
    return size ? number(skip_fields(line + size + 2, 19)) : 0;
}

static void clear_marks(void) {
    for (u64 *eight = (u64 *)marks; eight < (u64 *)(marks + MAX_PID); eight++)
        if (*eight) *eight = CLEAR;
}

/* For a supervisor: kills its descendants once over, but for those that `spare` chooses. Returns how many. */
long kill_descendants(int (*spare)(int pid)) {
    long killed = 0;
    load_table();
    marks[sys(getpid)] = SPARED;
    mark_descendants();
    for (struct process *process = table; process < table + table_size; process++)
        if (marks[process->pid] == FOUND && process->alive && !(spare && spare(process->pid)))
            sys(kill, process->pid, SIGKILL), killed++;
    clear_marks();
    return killed;
}

/* Stops the marked processes and their descendants until no new one shows, so that none can fork out of
 * reach, then kills them. With `job`, whole groups are signalled, and the supervisor's exit is the proof. */
static long kill_marked(struct stream *job, int descendants) {
    long deadline = clock_ns(MONOTONIC) + KILL_SECONDS * 1000000000l, alive = 1, own_group = sys(getpgid, 0);
    for (int round = 0; (alive || (job && job->supervisor)) && clock_ns(MONOTONIC) < deadline; round++) {
        int fresh = 0;
        load_table();
        if (descendants) mark_descendants();
        alive = 0;
        for (int pass = 0; pass < 2 && (!fresh || round >= FREEZE_ROUNDS); pass++)
            for (struct process *process = table; process < table + table_size; process++) {
                if (marks[process->pid] < FOUND || (!pass && marks[process->pid] == STOPPED)) continue;
                int signal = pass ? SIGKILL : SIGSTOP;
                if (job && process->group > 1 && process->group != own_group) sys(kill, -process->group, signal);
                sys(kill, process->pid, signal);
                marks[process->pid] = STOPPED;
                fresh += !pass, alive += process->alive;
            }
        reap();
        if (!fresh && (alive || (job && job->supervisor))) sys(ppoll, 0, 0, (&(struct timespec){0, 1000000}));
        alive += fresh;
    }
    clear_marks();
    return alive || (job && job->supervisor) ? -EBUSY : 0;
}

long kill_job(struct stream *stream, int background) {
    if (!stream || stream->kind != JOB) return 0;
    read_report(stream), reap();
    int running = stream->pid && !stream->exited_ns;
    if (!stream->pid) background = 1;
    if (running) marks[stream->pid] = FOUND;
    if (running && background) sys(kill, -stream->pid, SIGSTOP);
    if (background && stream->supervisor) marks[stream->supervisor] = SPARED;
    else if (!running) return 0;
    return kill_marked(background ? stream : 0, 1);
}

/* Only SIGKILL is confirmed, and can take the descendants too. */
long kill_pids(int signal, int descendants, char **pids) {
    for (; *pids; pids++) {
        long pid = number(*pids);
        if (pid <= 1 || pid >= MAX_PID || pid == sys(getpid)) continue;
        if (signal == SIGKILL) marks[pid] = FOUND;
        else sys(kill, pid, signal);
    }
    return signal == SIGKILL ? kill_marked(0, descendants) : 0;
}
