/* Starting and watching the shim's child processes, called jobs here.
 * A job is a command, or a file operation, which runs in a child so as not to hold up the loop.
 *
 * Each command has a supervisor, which adopts its orphans. So whatever the command detaches can still be
 * traced to it, and killed with it. */
#include "shim.h"

enum { MONOTONIC = 1, REPORT_FD = 3 };
/* `watched.ended_ns` is 0 but in the last report of a watched command. */
struct report { int pid, exited, code; struct watched watched; };

struct rlimit file_limit;

static NORETURN void refuse(const char *subject, const char *cause, int code) {
    write_all(2, subject, strlen(subject));
    write_all(2, cause, strlen(cause));
    quit(code);
}

/* Searches PATH. Returns only with the reason for not running. `argv[-1]` may be overwritten. */
static long run_program(char **argv, char **env) {
    char path[PATH_MAX], folder[PATH_MAX];
    const char *search = "/usr/local/bin:/usr/bin:/bin";
    long result = -ENOENT;
    for (char **variable = env; *variable; variable++)
        if (after(*variable, "PATH=")) search = *variable + 5;
    for (const char *at = argv[0]; *at; at++)
        if (*at == '/') search = "";
    do {
        long size = 0;
        for (; *search && *search != ':'; search++)
            if (size < PATH_MAX - 1) folder[size++] = *search;
        folder[size] = 0;
        long error = sys(execve, join(path, folder, size ? "/" : "", argv[0]), argv, env);
        if (error == -ENOEXEC) return argv[0] = path, argv[-1] = "/bin/sh", sys(execve, argv[-1], argv - 1, env);
        if (error != -ENOENT && error != -ENOTDIR) result = error;
    } while (*search++);
    return result;
}

static void become(long uid, long gid, const char *list) {
    u32 groups[256];
    long count = 0;
    while (*list && count < COUNT(groups)) {
        groups[count++] = number(list);
        while (*list && *list++ != ',') {}
    }
    /* A user namespace with one id refuses setgroups, and has no group to drop. */
    sys(setgroups, count, groups);
    if (sys(setresgid, gid, gid, gid) < 0 || sys(setresuid, uid, uid, uid) < 0)
        refuse(decimal(uid), ": cannot become this user\n", 126);
}

/* `args`: marked, uid, gid, groups, cwd, whether a shell is wanted, the size of argv, argv, the environment. */
void execute(char **args) {
    int marked = number(args[0]) != 0, shell = number(args[5]);
    u64 none = 0;
    restrict_process(marked);
    become(number(args[1]), number(args[2]), args[3]);
    lower_capabilities(marked);
    if (sys(chdir, args[4]) < 0) refuse(args[4], ": cannot enter this working directory\n", 126);
    long count = number(args[6]), error = 0;
    char **argv = args + 6, **env = args + 7 + count;
    for (long i = 0; i < count; i++) argv[i] = argv[i + 1];
    argv[count] = 0;
    sys(rt_sigprocmask, SIG_SETMASK, &none, 0, sizeof none);
    char *shells[] = {"bash", "/bin/bash", "sh", "/bin/sh"};
    for (int i = 0; shell && i < COUNT(shells); i++) argv[0] = shells[i], error = run_program(argv, env);
    if (!shell) error = run_program(argv, env);
    if (error == -ENOENT) refuse(argv[0], ": not found\n", 127);
    refuse(argv[0], error == -E2BIG ? ": its arguments or variables are too long\n" : ": cannot be run\n", 126);
}

static void report(int pid, int exited, int code) {
    write_all(REPORT_FD, &(struct report){pid, exited, code}, sizeof(struct report));
}

/* `watch` is what `start_watch` takes, or null for a command that is not watched. */
static NORETURN void supervise(char **args, char **watch) {
    sys(prctl, PR_SET_CHILD_SUBREAPER, 1);
    if (watch) start_watch(watch);
    long pid = fork_process(), ended;
    if (pid == 0) {
        sys(setsid);
        report(sys(getpid), 0, 0);
        sys(prlimit64, 0, RLIMIT_NOFILE, &file_limit);
        execute(args);
    }
    for (int fd = 0; fd < REPORT_FD; fd++) sys(close, fd);
    if (pid < 0) report(0, 1, pid);
    else if (watch) {
        struct report last = {pid, 1};
        last.code = exit_code(watch_to_end(pid, &last.watched));
        write_all(REPORT_FD, &last, sizeof last);
    }
    for (int status; (ended = sys(wait4, -1, &status)) > 0;)
        if (ended == pid) report(pid, 1, exit_code(status));
    quit(0);
}

/* `args`: the operation, the view's descriptor or 0, and the operation's own words. */
static NORETURN void work(char **args, int pipes[4][2]) {
    int view = number(args[1]);
    for (int fd = 0; fd < 3; fd++) sys(dup3, pipes[fd][fd != 0], fd);
    if (view && sys(setns, view, CLONE_NEWNS) < 0) quit(126);
    sys(dup3, pipes[REPORT_FD][1], REPORT_FD, O_CLOEXEC);
    close_from(REPORT_FD + 1);
    if (same(args[0], "spawn")) supervise(args + 1, 0);
    if (same(args[0], "watch")) supervise(args + 4 + WATCHED_FILES, args + 2);
    lower_capabilities(0);
    if (same(args[0], "read")) read_file(args[2], number(args[3]), number(args[4]));
    else if (same(args[0], "remove")) must(remove_path(args[2]), args[2]);
    else if (same(args[0], "pack")) pack(1, args[2], 0, args + 3);
    else if (same(args[0], "pack-paths")) pack_paths(args + 2);
    else if (same(args[0], "unpack")) unpack(0, args[2]);
    else if (same(args[0], "scan")) scan(args + 2);
    else if (same(args[0], "list")) list_names(args + 2);
    else if (same(args[0], "chown")) change_owner(args[2], number(args[3]), number(args[4]));
    else if (same(args[0], "rename")) rename_path(args[2], args[3]);
    else quit(ENOSYS);
    quit(0);
}

long start_job(u32 id, char **args) {
    int pipes[4][2] = {{-1, -1}, {-1, -1}, {-1, -1}, {-1, -1}};
    struct stream *stream = new_stream(id, JOB);
    long pid = stream ? 0 : -EMFILE;
    for (int i = 0; i < 4 && pid == 0; i++) pid = sys(pipe2, pipes[i], O_CLOEXEC);
    if (pid == 0 && (pid = fork_process()) == 0) work(args, pipes);
    for (int i = 0; i < 4; i++) {
        close_fd(&pipes[i][i != 0]);
        if (pid < 0) close_fd(&pipes[i][i == 0]);
        else sys(fcntl, pipes[i][i == 0], F_SETFL, O_NONBLOCK);
    }
    if (pid < 0 && stream) stream->kind = UNUSED;
    if (pid < 0) return pid;
    stream->input = pipes[0][1], stream->output[0] = pipes[1][0], stream->output[1] = pipes[2][0];
    stream->report = pipes[REPORT_FD][0];
    if (same(args[0], "spawn") || same(args[0], "watch")) stream->supervisor = pid;
    else stream->pid = pid, stream->operation_started_ns = clock_ns(MONOTONIC);
    return 0;
}

static void note_exit(struct stream *stream, int code) {
    if (!stream->exited_ns) stream->exited_ns = clock_ns(MONOTONIC), stream->code = code;
}

void read_report(struct stream *stream) {
    struct report report;
    long got;
    while ((got = sys(read, stream->report, &report, sizeof report)) == sizeof report) {
        stream->pid = report.pid;
        if (report.watched.ended_ns) send_frame(stream->id, WATCHED, &report.watched, sizeof report.watched);
        if (report.exited) note_exit(stream, report.code);
    }
    if (got == 0) close_fd(&stream->report);
}

/* Root inside may stop or kill a supervisor. The command then becomes our child, and its end is still seen. */
void reap(void) {
    int status;
    for (long pid; (pid = sys(wait4, -1, &status, WNOHANG | WUNTRACED)) > 0;)
        for (struct stream *stream = streams; stream < streams + stream_count; stream++) {
            if (stream->kind != JOB) continue;
            if (!stream->pid || pid == stream->supervisor) read_report(stream);
            if (pid != stream->supervisor && (pid != stream->pid || stream->exited_ns)) continue;
            if ((status & 0xff) == 0x7f) sys(kill, pid, SIGCONT);
            else if (pid != stream->supervisor) note_exit(stream, exit_code(status));
            else {
                stream->supervisor = 0;
                if (!stream->pid || sys(kill, stream->pid, 0) == -ESRCH) note_exit(stream, exit_code(status) ?: 137);
            }
        }
}
