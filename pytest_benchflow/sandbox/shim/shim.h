/* The declarations that the shim's C files share. channel.py and trees.py hold the other end of each format. */
#pragma once
#include "linux.h"

#define COUNT(array) ((long)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((long)(a) < (long)(b) ? (long)(a) : (long)(b))
#define IS(type, mode) (((mode) & S_IFMT) == S_IF##type)
#define NORETURN __attribute__((noreturn))

/* runtime.c */
extern char **environment;
void *memcpy(void *to, const void *from, u64 size);
void *memset(void *to, int byte, u64 size);
u64 strlen(const char *text);
int same(const char *a, const char *b);
const char *after(const char *text, const char *prefix);
long number(const char *text);
const char *decimal(u64 value);
char *join(char *path, const char *a, const char *b, const char *c);
long open_at(int folder, const char *name, int flags);
long read_whole(int folder, const char *name, char *buffer, long size);
long read_all(int fd, void *data, long size);
long write_all(int fd, const void *data, long size);
void close_fd(int *fd);
void close_from(int first);
long clock_ns(int clock);
long fork_process(void);
int exit_code(int status);
NORETURN void quit(int code);
long must(long result, const char *subject);

struct listing { int fd; long at, size; char buffer[8192] __attribute__((aligned(8))); };
const char *next_name(struct listing *listing);

/* server.c and streams.c */
enum frame_kind { REQUEST, OUTPUT, ERRORS, EXIT, CREDIT, INPUT, INPUT_END, DROP, CONNECT, WATCHED };
/* A frame of output costs its size plus FRAME_COST, so that tiny ones cannot fill the host's memory either. */
enum { WINDOW = 1 << 20, CHUNK = 1 << 16, FRAME_COST = 128, MAX_STREAMS = 4096 };
/* So long a file operation's output waits in its pipe, for most are over by then, and answer in one write. */
enum { HOLD_NS = 2000000 };
enum stream_kind { UNUSED, JOB, LISTENER, CONNECTION };
struct stream {
    enum stream_kind kind;
    u32 id;
    int input, output[2], report;
    int supervisor, pid, code;
    /* `exited_ns` is when the command ended. Once `finished`, the host has been told, and output is discarded. */
    long exited_ns, credit;
    int finished, input_ends;
    /* When a file operation started, and 0 for any other stream. */
    long operation_started_ns;
    char *pending;
    long pending_at, pending_size;
};
extern struct stream streams[MAX_STREAMS];
extern int stream_count, host_gone;
NORETURN void serve(void);
void send_frame(u32 id, enum frame_kind kind, const void *data, long size);
void send_number(u32 id, enum frame_kind kind, int value);
void send_text(u32 id, const char *text);
struct stream *new_stream(u32 id, enum stream_kind kind);
struct stream *find_stream(u32 id);
void queue_input(struct stream *stream, const char *data, long size);
void pump_input(struct stream *stream);
long pump_output(struct stream *stream, int which, long limit);
void drop_stream(struct stream *stream);
int holds_output(struct stream *stream);
int settle_stream(struct stream *stream);

/* jobs.c */
extern struct rlimit file_limit;
long start_job(u32 id, char **args);
void read_report(struct stream *stream);
void reap(void);
NORETURN void execute(char **args);

/* watch.c */
enum { WATCHED_FILES = 2 };
struct writes { long count, in_doubt, by_child, replaced; };
struct watched { long started_ns, ended_ns, outlived; struct writes files[WATCHED_FILES]; };
void start_watch(char **args);
int watch_to_end(int pid, struct watched *found);

/* processes.c */
extern int proc_folder;
long list_processes(u32 id);
long is_alone(void);
long kill_job(struct stream *stream, int background);
long oldest_child_ticks(int pid);
long kill_descendants(int (*spare)(int pid));
long kill_pids(int signal, int descendants, char **pids);

/* relay.c */
long start_listener(u32 id);
void accept_connection(struct stream *listener);

/* confine.c and view.c */
extern u64 allowed_capabilities;
extern int confined;
void restrict_process(int marked);
void lower_capabilities(int marked);
long open_view(u64 capabilities, char **args);
long close_view(int view, char **paths);

/* paths.c, pack.c, unpack.c and sha256.c */
enum { HARD_LINK = 1, OPAQUE = 2, EMPTY_FIRST = 4, KEEP_MODE = 8, KEEP_OWNER = 16, HAS_ATTRIBUTES = 32, IS_SPARSE = 64 };
struct record { u32 mode, uid, gid, flags, path_size, link_size; u64 size, inode; long mtime_ns, ctime_ns; };
long open_folder(int parent, const char *name, int flags);
long open_parent(const char *path, const struct record *creator, const char **name);
long empty_folder(int folder);
long remove_at(int parent, const char *name);
long remove_path(const char *path);
void read_file(const char *path, long limit, int follow);
void pack(int fd, const char *path, int layer, char **patterns);
void pack_paths(char **paths);
void scan(char **args);
void list_names(char **folders);
void change_owner(const char *path, u32 uid, u32 gid);
void rename_path(const char *from, const char *to);
void unpack(int fd, const char *root);
long hash_file(int fd, u8 digest[32]);

/* launch.c */
NORETURN void launch(char **steps);
NORETURN void enter(char **args);

/* gate.c */
NORETURN void gate(char **args);
