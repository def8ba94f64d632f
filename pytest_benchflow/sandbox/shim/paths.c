/* Reaching, reading and removing a path, in a file system where someone else may have planted links. */
#include "shim.h"

enum { MAX_DEPTH = 64, MAX_ROUNDS = 1 << 16 };

/* Follows a link only if it is root's, or leads to its own maker's folder: so it lends nobody our power. */
long open_folder(int parent, const char *name, int flags) {
    struct stat link, target;
    long fd = open_at(parent, name, flags | O_DIRECTORY | O_NOFOLLOW);
    if (fd >= 0 || sys(fstatat, parent, name, &link, AT_SYMLINK_NOFOLLOW) < 0 || !IS(LNK, link.mode)) return fd;
    if ((fd = open_at(parent, name, flags | O_DIRECTORY)) < 0) return fd;
    if (link.uid == 0 || (sys(fstat, fd, &target) == 0 && target.uid == link.uid)) return fd;
    return sys(close, fd), -ELOOP;
}

/* The folder that holds `path`, and its last name. With a `creator`, missing folders are made for that owner.
 * The folder cannot be listed through the descriptor: opening one for that makes fuse-overlayfs read all of it. */
long open_parent(const char *path, const struct record *creator, const char **name) {
    long fd = open_at(AT_FDCWD, *path == '/' ? "/" : ".", O_PATH | O_DIRECTORY);
    for (char part[256]; fd >= 0;) {
        long size = 0;
        while (*path == '/') path++;
        while (path[size] && path[size] != '/') size++;
        if (!path[size]) return *name = size ? path : ".", fd;
        if (size >= (long)sizeof part) return sys(close, fd), -ENAMETOOLONG;
        memcpy(part, path, size), part[size] = 0, path += size;
        long next = open_folder(fd, part, O_PATH);
        if (next == -ENOENT && creator && ((next = sys(mkdirat, fd, part, 0755)) == 0 || next == -EEXIST)) {
            if (next == 0) sys(fchownat, fd, part, creator->uid, creator->gid, AT_SYMLINK_NOFOLLOW);
            next = open_folder(fd, part, O_PATH);
        }
        sys(close, fd), fd = next;
    }
    return fd;
}

/* One pass. Returns how many names it met. What lies too deep is moved up to `top`, for a later pass. */
static long sweep(int top, int folder, int depth) {
    static u64 serial;
    struct listing names = {.fd = open_at(folder, ".", O_DIRECTORY)};
    long count = names.fd < 0 ? names.fd : 0;
    for (const char *name; count >= 0 && (name = next_name(&names));) {
        long result = sys(unlinkat, folder, name, 0);
        if (result == -EISDIR && depth == MAX_DEPTH) {
            do result = sys(renameat, folder, name, top, decimal(serial++));
            while (result == -ENOTEMPTY || result == -ENOTDIR);
        } else if (result == -EISDIR) {
            long child = result = open_at(folder, name, O_DIRECTORY | O_NOFOLLOW);
            if (child >= 0) result = sweep(top, child, depth + 1), sys(close, child);
            if (result >= 0) result = sys(unlinkat, folder, name, AT_REMOVEDIR);
        }
        /* A mount point cannot go. It has been emptied, or holds what the backend put there. */
        if (result == -EBUSY) continue;
        count = result >= 0 || result == -ENOENT || result == -ENOTEMPTY ? count + 1 : result;
    }
    sys(close, names.fd);
    return count;
}

long empty_folder(int folder) {
    long met = 1;
    for (int round = 0; met > 0 && round < MAX_ROUNDS; round++) met = sweep(folder, folder, 0);
    return met > 0 ? -ENOTEMPTY : met;
}

long remove_at(int parent, const char *name) {
    long result = sys(unlinkat, parent, name, 0);
    if (result == -EISDIR) {
        long folder = result = open_at(parent, name, O_DIRECTORY | O_NOFOLLOW);
        if (folder >= 0) result = empty_folder(folder), sys(close, folder);
        if (result == 0 && (result = sys(unlinkat, parent, name, AT_REMOVEDIR)) == -EBUSY) result = 0;
    }
    return result == -ENOENT ? 0 : result;
}

long remove_path(const char *path) {
    const char *name;
    long parent = open_parent(path, 0, &name);
    return parent == -ENOENT || parent == -ENOTDIR ? 0 : parent < 0 ? parent : remove_at(parent, name);
}

void rename_path(const char *from, const char *to) {
    const char *old_name, *new_name;
    long old_parent = must(open_parent(from, 0, &old_name), from);
    long new_parent = must(open_parent(to, &(struct record){0}, &new_name), to);
    must(sys(renameat, old_parent, old_name, new_parent, new_name), from);
}

/* Writes at most `limit` bytes of a regular file to stdout. */
void read_file(const char *path, long limit, int follow) {
    static char chunk[CHUNK];
    struct stat status;
    const char *name = path;
    long parent = follow ? AT_FDCWD : must(open_parent(path, 0, &name), path), got;
    long fd = must(open_at(parent, name, O_NONBLOCK | (follow ? 0 : O_NOFOLLOW)), path);
    must(sys(fstat, fd, &status), path);
    must(IS(REG, status.mode) ? 0 : IS(DIR, status.mode) ? -EISDIR : -EINVAL, path);
    for (; (got = must(sys(read, fd, chunk, MIN(limit, CHUNK)), path)); limit -= got) must(write_all(1, chunk, got), path);
}
