/* One file operation by system calls that Python and the shell's tools seldom make: OPERATION PATH OTHER_PATH. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <utime.h>

#define IS(name) (strcmp(argv[1], name) == 0)

int main(int argc, char **argv) {
    const char *path = argv[2], *other = argv[3];
    char name[64];
    if (IS("creat")) return write(creat(path, 0640), "creat", 5) < 0;
    if (IS("openat2")) {
        unsigned long long how[3] = {O_WRONLY | O_CREAT, 0644, 0};
        return write(syscall(437, AT_FDCWD, path, how, sizeof how), "openat2", 7) < 0;
    }
    if (IS("mmap")) {
        struct stat status;
        int file = open(path, O_RDWR);
        if (fstat(file, &status) || !status.st_size) return 1;
        char *bytes = mmap(NULL, 1, PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        bytes[0] ^= 1;
        return 0;
    }
    if (IS("reopen")) {
        snprintf(name, sizeof name, "/proc/self/fd/%d", open(path, O_PATH));
        return write(open(name, O_WRONLY | O_TRUNC | O_NONBLOCK), "reopen", 6) < 0;
    }
    if (IS("unnamed")) {
        int file = open(".", O_TMPFILE | O_WRONLY, 0644);
        snprintf(name, sizeof name, "/proc/self/fd/%d", file);
        return write(file, "unnamed", 7) < 0 || linkat(AT_FDCWD, name, AT_FDCWD, path, AT_SYMLINK_FOLLOW);
    }
    if (IS("write-after-rename")) {
        int file = open(path, O_WRONLY | O_CREAT, 0644);
        return rename(path, other) || usleep(2000) || write(file, "late", 4) < 0;
    }
    if (IS("socket")) {
        struct sockaddr_un address = {AF_UNIX};
        strncpy(address.sun_path, path, sizeof address.sun_path - 1);
        return bind(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address) < 0;
    }
    if (IS("exchange")) return renameat2(AT_FDCWD, path, AT_FDCWD, other, RENAME_EXCHANGE) < 0;
    if (IS("no-replace")) return renameat2(AT_FDCWD, path, AT_FDCWD, other, RENAME_NOREPLACE) < 0;
    if (IS("truncate")) return truncate(path, 3) < 0;
    if (IS("fchmod")) return fchmod(open(path, O_RDONLY), 0705) < 0;
    if (IS("utime")) return utime(path, &(struct utimbuf){5, 5}) < 0;
    if (IS("setxattr")) return setxattr(path, "user.new", "1", 1, 0) < 0;
    if (IS("removexattr")) return removexattr(path, "user.old") < 0;
    return 2;
}
