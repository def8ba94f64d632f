/* Dropping, in a command's process, the capabilities and system calls that the sandbox must not have. */
#include "shim.h"

/* A process that lacks a capability of another's cannot inspect it: no ptrace, no /proc/PID/{root,fd,mem}.
 * Commands in a private view keep this harmless one, which the rest of the sandbox lacks. */
enum { CAP_LEASE = 28 };

/* Docker's default set, without MKNOD. */
u64 allowed_capabilities = 0xa00425fb;
int confined;

struct instruction { u16 code; u8 yes, no; u32 value; };
enum { LOAD = 0x20, IF_EQUAL = 0x15, IF_AT_LEAST = 0x35, IF_ANY_BIT = 0x45, RETURN = 6 };
enum { ALLOW = 0x7fff0000, FAIL = 0x50000, NUMBER_AT = 0, ARCH_AT = 4, FIRST_ARGUMENT_AT = 16 };
enum { SECOND_ARGUMENT_AT = 24, TIOCSTI = 0x5412, TIOCLINUX = 0x541c };

/* What needs no capability, and still reaches past the sandbox or widens the kernel's surface.
 * The two that make namespaces come first. The second row is the same calls of 32-bit programs. */
static const u16 CALLS[2][11] = {
    {SYS_clone, SYS_unshare, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_bpf, SYS_perf_event_open,
     SYS_userfaultfd, SYS_fanotify_init, SYS_syslog, SYS_quotactl},
    {120, BY_ARCH(310, 337), BY_ARCH(286, 309), BY_ARCH(287, 310), BY_ARCH(288, 311), BY_ARCH(357, 386),
     BY_ARCH(336, 364), BY_ARCH(374, 388), BY_ARCH(338, 367), 103, 131},
};

static struct instruction program[96], *end = program;

static void emit(int code, u32 value, int yes, int no) { *end++ = (struct instruction){code, yes, no, value}; }

static void deny(int test, u32 value, int error) { emit(test, value, 0, 1), emit(RETURN, FAIL | error, 0, 0); }

static void filter_calls(const u16 *calls, int ioctl) {
    emit(LOAD, NUMBER_AT, 0, 0);
    deny(IF_AT_LEAST, 0x40000000, ENOSYS);
    /* Its flags are out of a filter's sight. C libraries fall back on clone. */
    deny(IF_EQUAL, SYS_clone3, ENOSYS);
    deny(IF_EQUAL, SYS_io_uring_setup, ENOSYS);
    for (int i = 2; i < COUNT(CALLS[0]); i++) deny(IF_EQUAL, calls[i], EPERM);
    /* These two type into a terminal, which in a kept sandbox's shell is the user's own. */
    emit(IF_EQUAL, ioctl, 0, 6);
    emit(LOAD, SECOND_ARGUMENT_AT, 0, 0);
    deny(IF_EQUAL, TIOCSTI, EPERM);
    deny(IF_EQUAL, TIOCLINUX, EPERM);
    emit(RETURN, ALLOW, 0, 0);
    emit(IF_EQUAL, calls[0], 1, 0);
    emit(IF_EQUAL, calls[1], 0, 3);
    emit(LOAD, FIRST_ARGUMENT_AT, 0, 0);
    deny(IF_ANY_BIT, CLONE_NEWUSER, EPERM);
    emit(RETURN, ALLOW, 0, 0);
}

static u64 kept(int marked) { return allowed_capabilities | (u64)marked << CAP_LEASE; }

/* The part that needs our capabilities, and so comes before the change of user. */
void restrict_process(int marked) {
    if (!confined) return;
    emit(LOAD, ARCH_AT, 0, 0);
    emit(IF_EQUAL, BY_ARCH(0xc000003e, 0xc00000b7), 0, 0);
    filter_calls(CALLS[0], SYS_ioctl);
    program[1].no = end - program - 2;
    filter_calls(CALLS[1], 54);
    struct { u16 size; struct instruction *program; } filter = {end - program, program};
    must(sys(prctl, PR_SET_SECCOMP, 2, &filter), "seccomp");
    for (int bit = 0; sys(prctl, PR_CAPBSET_READ, bit) >= 0; bit++)
        if (!(kept(marked) >> bit & 1)) must(sys(prctl, PR_CAPBSET_DROP, bit), "capabilities");
    if (marked) sys(prctl, PR_SET_KEEPCAPS, 1);
}

void lower_capabilities(int marked) {
    struct { u32 version; int pid; } header = {0x20080522, 0};
    struct { u32 effective, permitted, inheritable; } sets[2];
    if (!confined) return;
    must(sys(capget, &header, sets), "capabilities");
    for (int half = 0; half < 2; half++) {
        sets[half].permitted &= kept(marked) >> 32 * half;
        sets[half].effective &= sets[half].permitted;
        sets[half].inheritable = half ? 0 : (u32)marked << CAP_LEASE;
    }
    must(sys(capset, &header, sets), "capabilities");
    if (marked) must(sys(prctl, PR_CAP_AMBIENT, 2 /* raise */, CAP_LEASE), "capabilities");
}
