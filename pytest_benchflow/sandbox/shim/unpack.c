/* Creating files, folders and links from the records that the host sends.
 * What is in the way is replaced, and never written through. */
#include "shim.h"

enum { UTIME_OMIT = (1 << 30) - 2 };

static char path[PATH_MAX];

static void take(int fd, void *data, long size) { must(read_all(fd, data, size) == size ? 0 : -EIO, path); }

static void take_text(int fd, char *text, long size) {
    must(size < PATH_MAX ? 0 : -ENAMETOOLONG, path);
    take(fd, text, size), text[size] = 0;
}

/* With a null `name`, `fd` is the file itself. */
static void set_time(int fd, const char *name, long ns) {
    long within = (ns % 1000000000 + 1000000000) % 1000000000;
    struct timespec times[2] = {{0, UTIME_OMIT}, {(ns - within) / 1000000000, within}};
    sys(utimensat, fd, name, times, name ? AT_SYMLINK_NOFOLLOW : 0);
}

/* The owner goes first, since changing it clears the setuid bit. */
static void finish(int fd, const struct record *record, u32 keep) {
    if (!(keep & KEEP_OWNER)) must(sys(fchown, fd, record->uid, record->gid), path);
    if (!(keep & KEEP_MODE)) must(sys(fchmod, fd, record->mode & 07777), path), set_time(fd, 0, record->mtime_ns);
    sys(close, fd);
}

static void make_folder(int parent, const char *name, const struct record *record) {
    long fd = record->flags & EMPTY_FIRST ? open_at(parent, name, O_DIRECTORY | O_NOFOLLOW)
                                          : open_folder(parent, name, O_RDONLY);
    u32 keep = fd >= 0 ? record->flags : 0;
    if (fd < 0) {
        sys(unlinkat, parent, name, 0);
        long made = sys(mkdirat, parent, name, 0700);
        must(made == -EEXIST ? 0 : made, path);
        fd = must(open_at(parent, name, O_DIRECTORY | O_NOFOLLOW), path);
    }
    if (record->flags & EMPTY_FIRST) must(empty_folder(fd), path);
    if (record->flags & OPAQUE) must(sys(fsetxattr, fd, "user.overlay.opaque", "y", 1), path);
    finish(fd, record, keep);
}

/* A file that is a mount point, as Docker's /etc/hosts is, can only be overwritten. */
static void make_file(int input, int parent, const char *name, const struct record *record, int mounted) {
    static char chunk[CHUNK];
    long fd = must(open_at(parent, name, O_WRONLY | O_NOFOLLOW | (mounted ? O_TRUNC : O_CREAT | O_EXCL)), path);
    for (long left = record->size, size; (size = MIN(left, CHUNK)); left -= size)
        take(input, chunk, size), must(write_all(fd, chunk, size), path);
    finish(fd, record, 0);
}

static void make_hard_link(int parent, const char *name, const char *twin) {
    const char *twin_name;
    long twin_parent = must(open_parent(twin, 0, &twin_name), twin);
    must(sys(linkat, twin_parent, twin_name, parent, name), path), sys(close, twin_parent);
}

static void make_special(int parent, const char *name, const struct record *record, const char *link) {
    sys(umask, 0);
    /* The only device that a record makes is number 0, an overlay's mark for a deleted file. */
    must(IS(LNK, record->mode) ? sys(symlinkat, link, parent, name) : sys(mknodat, parent, name, record->mode), path);
    sys(umask, 022);
    sys(fchownat, parent, name, record->uid, record->gid, AT_SYMLINK_NOFOLLOW);
    set_time(parent, name, record->mtime_ns);
}

void unpack(int input, const char *root) {
    char relative[PATH_MAX], link[PATH_MAX], twin[PATH_MAX];
    const char *name;
    struct record record;
    for (long got; (got = read_all(input, &record, sizeof record));) {
        must(got == sizeof record ? 0 : -EIO, root);
        take_text(input, relative, record.path_size), take_text(input, link, record.link_size);
        must(*join(path, root, relative, "") ? 0 : -ENAMETOOLONG, relative);
        long parent = must(open_parent(path, &record, &name), path);
        if (IS(DIR, record.mode)) make_folder(parent, name, &record);
        else {
            long cleared = record.flags & EMPTY_FIRST ? remove_at(parent, name) : sys(unlinkat, parent, name, 0);
            must(cleared == -ENOENT || cleared == -EBUSY ? 0 : cleared, path);
            if (record.flags & HARD_LINK) make_hard_link(parent, name, join(twin, root, link, ""));
            else if (IS(REG, record.mode)) make_file(input, parent, name, &record, cleared == -EBUSY);
            else make_special(parent, name, &record, link);
        }
        sys(close, parent);
    }
}
