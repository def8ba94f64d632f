/* Opening and closing private views. A view is a copy of the sandbox's mounts, with empty file systems on some
 * folders. */
#include "shim.h"

static int shared = -1;

/* A folder that is a mount point only in another namespace can be renamed or removed, which would take the
 * view's mount with it. Bound onto itself it can be neither, and rmdir's EBUSY proves that it is. */
static long pin(const char *path) {
    long result = 0;
    for (int attempt = 0; attempt < 100; attempt++) {
        sys(unlinkat, AT_FDCWD, path, 0);
        sys(mkdirat, AT_FDCWD, path, 0755);
        /* Through a descriptor, so that a link swapped in meanwhile cannot steer the mount. */
        long folder = open_at(AT_FDCWD, path, O_DIRECTORY | O_NOFOLLOW);
        result = folder < 0 ? folder : sys(fchdir, folder) ?: sys(mount, ".", ".", 0, MS_BIND | MS_REC);
        sys(close, folder), sys(chdir, "/");
        if (result == 0 && sys(unlinkat, AT_FDCWD, path, AT_REMOVEDIR) == -EBUSY) return 0;
    }
    return result ?: -EBUSY;
}

static void unpin(char **paths, char **end) {
    while (end > paths) sys(umount2, *--end, MNT_DETACH | UMOUNT_NOFOLLOW);
}

static long mount_private(char **paths) {
    long result = sys(unshare, CLONE_NEWNS) ?: sys(mount, 0, "/", 0, MS_REC | MS_PRIVATE);
    for (; *paths && result == 0; paths++) result = sys(mount, "tmpfs", *paths, "tmpfs", MS_NODEV, "mode=755");
    if (result == 0) result = open_at(proc_folder, "self/ns/mnt", O_RDONLY);
    must(sys(setns, shared, CLONE_NEWNS), "setns");
    return result;
}

/* `args`: the count of folders to pin, those with parents first, then the private ones. Returns a descriptor. */
long open_view(u64 capabilities, char **args) {
    char **pinned = args + 1, **paths = pinned + number(args[0]), **next = pinned;
    if (shared < 0) shared = open_at(proc_folder, "1/ns/mnt", O_RDONLY);
    long result = shared < 0 ? shared : sys(setns, shared, CLONE_NEWNS);
    allowed_capabilities &= capabilities, confined = 1;
    while (next < paths && result == 0) next += (result = pin(*next)) == 0;
    if (result == 0) result = mount_private(paths);
    if (result < 0) unpin(pinned, next);
    return result;
}

long close_view(int view, char **pinned) {
    char **end = pinned;
    while (*end) end++;
    unpin(pinned, end);
    return sys(close, view);
}
