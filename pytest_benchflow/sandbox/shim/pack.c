/* Walking a tree into records: with content for `pack`, and without for `scan`. Links are never followed. */
#include "shim.h"

/* The options of a scan, as files.py numbers them. */
enum { DIGEST = 1, ONLY_FOLDERS = 2, WITH_LISTINGS = 4 };
enum { AT_STATX_FORCE_SYNC = 0x2000, STATX_CTIME = 0x80, DT_UNKNOWN = 0, DT_DIR = 4 };

static struct {
    int fd, content, layer, options, attributes, chown;
    u32 uid, gid;
    long since_ns, enter_since_ns, levels, skip;
    char **patterns;
} walk;
static char path[PATH_MAX], buffer[CHUNK];
static long buffered;

static void flush(void) { must(write_all(walk.fd, buffer, buffered), path), buffered = 0; }

static void put(const void *data, long size) {
    if (buffered + size > CHUNK) flush();
    memcpy(buffer + buffered, data, size), buffered += size;
}

/* Matches one character against the start of a pattern, and returns the pattern's rest, or null. */
static const char *match_one(const char *pattern, u8 letter) {
    if (*pattern != '[') return *pattern == '?' || (u8)*pattern == letter ? pattern + 1 : 0;
    int negated = pattern[1] == '!' || pattern[1] == '^', found = 0;
    const u8 *first = (const u8 *)pattern + 1 + negated, *at = first;
    for (; *at && (*at != ']' || at == first); at++)
        if (at[1] == '-' && at[2] && at[2] != ']') found |= at[0] <= letter && letter <= at[2], at += 2;
        else found |= *at == letter;
    return !*at ? (letter == '[' ? pattern + 1 : 0) : found != negated ? (const char *)at + 1 : 0;
}

static int match(const char *pattern, const char *text) {
    const char *star = 0, *resume = 0, *rest;
    while (*text) {
        if (*pattern == '*') star = ++pattern, resume = text;
        else if ((rest = match_one(pattern, *text))) pattern = rest, text++;
        else if (star) pattern = star, text = ++resume;
        else return 0;
    }
    while (*pattern == '*') pattern++;
    return !*pattern;
}

/* As in tar, a relative pattern may match from any name on. */
static int excluded(void) {
    for (char **pattern = walk.patterns; *pattern; pattern++) {
        if (**pattern == '/' && match(*pattern, path)) return 1;
        for (const char *at = path + walk.skip; **pattern != '/' && *at; at++)
            if (*at == '/' && match(*pattern, at + 1)) return 1;
    }
    return 0;
}

/* The path under which this inode was packed before, or null. */
static const char *earlier_name(const struct stat *status) {
    static struct { u64 device, inode; const char *name; } seen[1 << 18];
    static char names[1 << 24];
    static long used, count;
    long slot = status->inode % COUNT(seen), size = strlen(path + walk.skip) + 1;
    for (; seen[slot].name; slot = (slot + 1) % COUNT(seen))
        if (seen[slot].inode == status->inode && seen[slot].device == status->device) return seen[slot].name;
    if (count >= COUNT(seen) / 2 || used + size > COUNT(names)) return 0;
    seen[slot].device = status->device, seen[slot].inode = status->inode;
    seen[slot].name = memcpy(names + used, path + walk.skip, size);
    used += size, count++;
    return 0;
}

static void put_record(const struct stat *status, u32 flags, const void *link, long link_size, u64 size) {
    struct record record = {status->mode, status->uid, status->gid, flags, strlen(path + walk.skip), link_size,
                            size, status->inode, (u64)status->mtime.sec * 1000000000 + status->mtime.nsec,
                            (u64)status->ctime.sec * 1000000000 + status->ctime.nsec};
    put(&record, sizeof record), put(path + walk.skip, record.path_size), put(link, link_size);
}

/* A file that shrinks meanwhile is padded to the size that its record gave. */
static void put_content(int fd, long left) {
    for (long got; left > 0; left -= got, buffered += got) {
        if (buffered == CHUNK) flush();
        long room = MIN(left, CHUNK - buffered);
        if (!(got = must(sys(read, fd, buffer + buffered, room), path))) memset(buffer + buffered, 0, got = room);
    }
}

/* HAS_ATTRIBUTES for a file with an ACL, capabilities or a user's extended attributes, which no record holds. */
static u32 attribute_flag(int fd) {
    static char names[CHUNK];
    long size = walk.attributes ? sys(flistxattr, fd, names, sizeof names) : 0;
    for (const char *name = names; name < names + size; name += strlen(name) + 1) {
        int engines = after(name, "user.overlay") || after(name, "user.fuseoverlayfs.") || after(name, "user.containers.");
        if (after(name, "system.posix_acl") || same(name, "security.capability") || (after(name, "user.") && !engines))
            return HAS_ATTRIBUTES;
    }
    return 0;
}

/* IS_SPARSE for a file whose holes are 1 MiB, or half of it. Linkers leave smaller ones in programs.
 * Few blocks alone prove nothing, as a file system may compress. FUSE may not tell where holes are. */
static u32 sparse_flag(int fd, const struct stat *status) {
    enum { SEEK_SET = 0, SEEK_HOLE = 4, FUSE_MAGIC = 0x65735546 };
    long system[16];
    long size = status->size, unstored = size - (long)status->blocks * 512;
    if (!walk.attributes || size <= 4096 || (unstored < 1 << 20 && (unstored < size / 2 || status->mode & 0111))) return 0;
    if (sys(statfs, path, system) == 0 && system[0] == FUSE_MAGIC) return IS_SPARSE;
    long hole = sys(lseek, fd, 0, SEEK_HOLE);
    if (hole > 0) must(sys(lseek, fd, 0, SEEK_SET), path);
    return hole >= 0 && hole < size ? IS_SPARSE : 0;
}

/* Whether a folder is older than `enter_since_ns`. FUSE is asked afresh, as the kernel keeps its old answers. */
static int is_too_old(int parent, const char *name, const struct stat *status) {
    struct { u32 mask, before[23]; long ctime_sec; u32 after[38]; } fresh;
    if (status->ctime.sec >= walk.enter_since_ns / 1000000000 || !walk.enter_since_ns) return 0;
    if (sys(statx, parent, name, AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC, STATX_CTIME, &fresh) < 0) return 0;
    return fresh.mask & STATX_CTIME && fresh.ctime_sec < walk.enter_since_ns / 1000000000;
}

static void visit_file(int parent, const char *name, struct stat *status) {
    u8 digest[32];
    const char *twin = walk.content && status->links > 1 ? earlier_name(status) : 0;
    if (twin) return put_record(status, HARD_LINK, twin, strlen(twin), 0);
    if (!walk.content && !(walk.options & DIGEST)) return put_record(status, 0, "", 0, status->size);
    long fd = open_at(parent, name, O_NOFOLLOW | O_NONBLOCK);
    if (fd == -ENOENT) return;
    int readable = fd >= 0 && sys(fstat, fd, status) == 0 && IS(REG, status->mode);
    if (walk.content) {
        must(readable ? 0 : fd < 0 ? fd : -EINVAL, path);
        put_record(status, attribute_flag(fd) | sparse_flag(fd, status), "", 0, status->size);
        put_content(fd, status->size);
    } else put_record(status, 0, digest, readable && hash_file(fd, digest) == 0 ? sizeof digest : 0, status->size);
    sys(close, fd);
}

static void visit(int parent, const char *name, int depth, int listed);

/* With `listed`, each is wanted however old it is. */
static void visit_children(int folder, int depth, int listed) {
    static struct listing listings[PATH_MAX / 2 + 1];
    struct listing *names = listings + depth;
    long size = same(path, "/") ? 0 : strlen(path);
    names->fd = folder, names->at = names->size = 0;
    for (const char *name; (name = next_name(names));) {
        u8 type = name[-1]; /* In a `struct dirent`, the type comes just before the name. */
        if (walk.options & ONLY_FOLDERS && type != DT_DIR && type != DT_UNKNOWN) continue;
        if (size + 1 + strlen(name) >= PATH_MAX) {
            must(walk.content ? -ENAMETOOLONG : 0, path);
            continue;
        }
        path[size] = '/', memcpy(path + size + 1, name, strlen(name) + 1);
        if (!excluded()) visit(folder, name, depth + 1, listed);
    }
    path[size] = 0;
}

static void visit(int parent, const char *name, int depth, int listed) {
    static char link[PATH_MAX];
    struct stat status;
    long result = sys(fstatat, parent, name, &status, AT_SYMLINK_NOFOLLOW);
    if (result < 0) return (void)must(walk.content && (!depth || result != -ENOENT) ? result : 0, path);
    if (walk.chown && (status.uid != walk.uid || status.gid != walk.gid))
        must(sys(fchownat, parent, name, walk.uid, walk.gid, AT_SYMLINK_NOFOLLOW), path);
    int changed = !walk.chown && status.ctime.sec * 1000000000 + status.ctime.nsec >= walk.since_ns;
    int wanted = changed || listed;
    if (IS(DIR, status.mode) && is_too_old(parent, name, &status)) {
        if (wanted) put_record(&status, 0, "", 0, 0);
    } else if (IS(DIR, status.mode)) {
        long folder = open_at(parent, name, O_DIRECTORY | O_NOFOLLOW);
        must(walk.content && folder != -ENOENT ? folder : 0, path);
        int opaque = walk.layer && sys(fgetxattr, folder, "user.overlay.opaque", link, 1) == 1;
        if (wanted) put_record(&status, opaque ? OPAQUE : attribute_flag(folder), "", 0, 0);
        if (depth + 1 != walk.levels) visit_children(folder, depth, changed && walk.options & WITH_LISTINGS);
        sys(close, folder);
        /* Filling a folder changes its time, so a layer gives the folder again. */
        if (walk.layer) put_record(&status, 0, "", 0, 0);
    } else if (!wanted || walk.options & ONLY_FOLDERS) return;
    else if (IS(REG, status.mode)) visit_file(parent, name, &status);
    else if (!IS(LNK, status.mode)) put_record(&status, 0, "", 0, 0);
    else if ((result = sys(readlinkat, parent, name, link, sizeof link)) > 0) put_record(&status, 0, link, result, 0);
}

/* A root that ends in "/." is the folder that its link leads to. */
static long visit_root(const char *root) {
    const char *name;
    long parent = open_parent(root, 0, &name), size = strlen(join(path, root, "", ""));
    if (size > 2 && same(path + size - 2, "/.")) path[size -= 2] = 0;
    if (walk.content) walk.skip = same(path, "/") ? 0 : size;
    if (parent >= 0 && (walk.content || !excluded())) visit(parent, name, 0, 0);
    if (parent >= 0) sys(close, parent);
    return parent;
}

/* Paths are given from the root on: "" for itself, then "/name". */
void pack(int fd, const char *root, int layer, char **patterns) {
    walk.fd = fd, walk.content = 1, walk.layer = layer, walk.patterns = patterns;
    must(visit_root(root), root), flush();
}

/* Each path by its whole name, and a folder without its content. Missing ones are skipped. */
void pack_paths(char **paths) {
    walk.fd = 1, walk.content = 1, walk.attributes = 1, walk.levels = 2;
    for (const char *name; *paths; paths++) {
        long parent = open_parent(*paths, 0, &name);
        if (parent < 0) continue;
        join(path, *paths, "", "");
        /* As below a root, where what has vanished is no error, and on the last level. */
        visit(parent, name, 1, 0), sys(close, parent);
    }
    flush();
}

/* `args`: the options, the oldest ctime wanted, the oldest of a folder to enter, the levels or 0 for all, the count
 * of roots, the roots, the patterns. A regular file's digest goes where a link's target would. */
void scan(char **args) {
    walk.fd = 1, walk.options = number(args[0]), walk.since_ns = number(args[1]);
    walk.enter_since_ns = number(args[2]), walk.levels = number(args[3]), walk.patterns = args + 5 + number(args[4]);
    for (char **root = args + 5; root < walk.patterns; root++) visit_root(*root);
    flush();
}

/* For each folder, the names in it and then an empty one, each ending in NUL. No file's status is asked for. */
void list_names(char **folders) {
    static struct listing names;
    walk.fd = 1;
    for (const char *name; *folders; folders++) {
        long parent = open_parent(*folders, 0, &name);
        names = (struct listing){.fd = parent < 0 ? parent : open_at(parent, name, O_DIRECTORY | O_NOFOLLOW)};
        while (names.fd >= 0 && (name = next_name(&names))) put(name, strlen(name) + 1);
        put("", 1), sys(close, names.fd), sys(close, parent);
    }
    flush();
}

void change_owner(const char *root, u32 uid, u32 gid) {
    static char *spared[] = {"/proc", "/sys", "/dev", "/.benchflow", 0};
    walk.chown = 1, walk.uid = uid, walk.gid = gid, walk.patterns = spared;
    must(visit_root(root), root);
}
