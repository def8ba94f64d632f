/* The part of Linux's interface that the shim uses. With no C library, it builds in a second and runs on any image. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

#if defined(__x86_64__)
#define BY_ARCH(x86, arm) (x86)
#elif defined(__aarch64__)
#define BY_ARCH(x86, arm) (arm)
#else
#error "only x86_64 and aarch64 are supported"
#endif

enum {
    SYS_read = BY_ARCH(0, 63), SYS_write = BY_ARCH(1, 64), SYS_close = BY_ARCH(3, 57),
    SYS_fstat = BY_ARCH(5, 80), SYS_mmap = BY_ARCH(9, 222), SYS_munmap = BY_ARCH(11, 215),
    SYS_rt_sigaction = BY_ARCH(13, 134), SYS_rt_sigprocmask = BY_ARCH(14, 135), SYS_ioctl = BY_ARCH(16, 29),
    SYS_getpid = BY_ARCH(39, 172), SYS_socket = BY_ARCH(41, 198), SYS_shutdown = BY_ARCH(48, 210),
    SYS_bind = BY_ARCH(49, 200), SYS_listen = BY_ARCH(50, 201), SYS_getsockname = BY_ARCH(51, 204),
    SYS_setsockopt = BY_ARCH(54, 208), SYS_clone = BY_ARCH(56, 220), SYS_execve = BY_ARCH(59, 221),
    SYS_wait4 = BY_ARCH(61, 260), SYS_kill = BY_ARCH(62, 129), SYS_fcntl = BY_ARCH(72, 25),
    SYS_chdir = BY_ARCH(80, 49), SYS_fchdir = BY_ARCH(81, 50),
    SYS_fchmod = BY_ARCH(91, 52), SYS_fchown = BY_ARCH(93, 55),
    SYS_umask = BY_ARCH(95, 166), SYS_getuid = BY_ARCH(102, 174), SYS_syslog = BY_ARCH(103, 116),
    SYS_setsid = BY_ARCH(112, 157), SYS_setgroups = BY_ARCH(116, 159), SYS_setresuid = BY_ARCH(117, 147),
    SYS_setresgid = BY_ARCH(119, 149), SYS_getpgid = BY_ARCH(121, 155), SYS_setfsuid = BY_ARCH(122, 151),
    SYS_setfsgid = BY_ARCH(123, 152), SYS_capget = BY_ARCH(125, 90), SYS_capset = BY_ARCH(126, 91),
    SYS_statfs = BY_ARCH(137, 43), SYS_pivot_root = BY_ARCH(155, 41), SYS_prctl = BY_ARCH(157, 167),
    SYS_mount = BY_ARCH(165, 40), SYS_umount2 = BY_ARCH(166, 39), SYS_sethostname = BY_ARCH(170, 161),
    SYS_quotactl = BY_ARCH(179, 60), SYS_fsetxattr = BY_ARCH(190, 7), SYS_fgetxattr = BY_ARCH(193, 10),
    SYS_getdents64 = BY_ARCH(217, 61), SYS_clock_gettime = BY_ARCH(228, 113), SYS_exit_group = BY_ARCH(231, 94),
    SYS_add_key = BY_ARCH(248, 217), SYS_request_key = BY_ARCH(249, 218), SYS_keyctl = BY_ARCH(250, 219),
    SYS_openat = BY_ARCH(257, 56), SYS_mkdirat = BY_ARCH(258, 34), SYS_mknodat = BY_ARCH(259, 33),
    SYS_fchownat = BY_ARCH(260, 54), SYS_fstatat = BY_ARCH(262, 79), SYS_unlinkat = BY_ARCH(263, 35),
    SYS_renameat = BY_ARCH(264, 38), SYS_linkat = BY_ARCH(265, 37), SYS_symlinkat = BY_ARCH(266, 36),
    SYS_readlinkat = BY_ARCH(267, 78), SYS_ppoll = BY_ARCH(271, 73), SYS_unshare = BY_ARCH(272, 97),
    SYS_utimensat = BY_ARCH(280, 88), SYS_accept4 = BY_ARCH(288, 242), SYS_signalfd4 = BY_ARCH(289, 74),
    SYS_dup3 = BY_ARCH(292, 24), SYS_pipe2 = BY_ARCH(293, 59), SYS_perf_event_open = BY_ARCH(298, 241),
    SYS_fanotify_init = BY_ARCH(300, 262), SYS_prlimit64 = BY_ARCH(302, 261), SYS_setns = BY_ARCH(308, 268),
    SYS_bpf = BY_ARCH(321, 280), SYS_userfaultfd = BY_ARCH(323, 282), SYS_io_uring_setup = 425,
    SYS_inotify_init1 = BY_ARCH(294, 26), SYS_inotify_add_watch = BY_ARCH(254, 27), SYS_waitid = BY_ARCH(247, 95),
    SYS_lseek = BY_ARCH(8, 62), SYS_flistxattr = BY_ARCH(196, 13), SYS_statx = BY_ARCH(332, 291),
    SYS_clone3 = 435, SYS_close_range = 436, SYS_mount_setattr = 442,
};

enum {
    EPERM = 1, ENOENT = 2, ESRCH = 3, EINTR = 4, EIO = 5, E2BIG = 7, ENOEXEC = 8, EAGAIN = 11, EACCES = 13,
    EBUSY = 16, EEXIST = 17, ENOTDIR = 20, EISDIR = 21, EINVAL = 22, EMFILE = 24, ENAMETOOLONG = 36,
    ENOSYS = 38, ENOTEMPTY = 39, ELOOP = 40,

    O_RDONLY = 0, O_WRONLY = 1, O_RDWR = 2, O_CREAT = 0100, O_EXCL = 0200, O_TRUNC = 01000, O_NONBLOCK = 04000,
    O_DIRECTORY = BY_ARCH(0200000, 040000), O_NOFOLLOW = BY_ARCH(0400000, 0100000), O_CLOEXEC = 02000000,
    O_PATH = 010000000,
    AT_FDCWD = -100, AT_SYMLINK_NOFOLLOW = 0x100, AT_REMOVEDIR = 0x200, F_SETFL = 4, FIONREAD = 0x541b,
    S_IFMT = 0170000, S_IFSOCK = 0140000, S_IFLNK = 0120000, S_IFREG = 0100000, S_IFDIR = 040000,
    S_IFIFO = 010000, PATH_MAX = 4096,

    SIGKILL = 9, SIGCHLD = 17, SIGCONT = 18, SIGSTOP = 19, SIG_SETMASK = 2, WNOHANG = 1, WUNTRACED = 2,
    POLLIN = 1, POLLOUT = 4, RLIMIT_CORE = 4, RLIMIT_NOFILE = 7, AF_INET = 2, SOCK_STREAM = 1,

    PR_SET_PDEATHSIG = 1, PR_SET_DUMPABLE = 4, PR_SET_KEEPCAPS = 8, PR_SET_SECCOMP = 22, PR_CAPBSET_READ = 23,
    PR_CAPBSET_DROP = 24, PR_SET_CHILD_SUBREAPER = 36, PR_CAP_AMBIENT = 47,

    CLONE_NEWNS = 0x20000, CLONE_NEWUSER = 0x10000000,
    MS_RDONLY = 1, MS_NOSUID = 2, MS_NODEV = 4, MS_REMOUNT = 32, MS_BIND = 0x1000, MS_REC = 0x4000,
    MS_PRIVATE = 0x40000, MNT_DETACH = 2, UMOUNT_NOFOLLOW = 8,
};

struct timespec { long sec, nsec; };
struct pollfd { int fd; short events, revents; };
struct rlimit { u64 soft, hard; };
struct dirent { u64 inode; long offset; u16 length; u8 type; char name[]; };
struct stat {
    u64 device, inode;
#ifdef __x86_64__
    u64 links;
    u32 mode, uid, gid, pad;
    u64 rdev, size;
#else
    u32 mode, links, uid, gid;
    u64 rdev, pad, size;
#endif
    u64 block_size, blocks;
    struct timespec atime, mtime, ctime;
    u64 reserved[3];
};

/* Returns the result, or minus the error's number. */
long system_call(long number, long a, long b, long c, long d, long e, long f);
#define SYS_PADDED(n, a, b, c, d, e, f, ...) \
    system_call(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define sys(...) SYS_PADDED(SYS_##__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
