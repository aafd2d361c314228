/* Preloaded, this makes account look-ups behave as with a directory in trouble. $FAKE_DIRECTORY is a folder:
 *
 *   hang             look-ups block while this exists
 *   hang-FUNCTION    only those by that function do, such as getgrgid_r
 *   away             look-ups find nobody
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int exists(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_DIRECTORY"), name);
    return access(path, F_OK) == 0;
}

#define LOOK_UP(function, key_type, entry_type)                                                   \
    int function(key_type key, entry_type *entry, char *room, size_t size, entry_type **result) { \
        while (exists("hang") || exists("hang-" #function)) usleep(10000);                        \
        if (exists("away")) return *result = NULL, 0;                                             \
        __typeof__(&function) real = dlsym(RTLD_NEXT, #function);                                 \
        return real(key, entry, room, size, result);                                              \
    }

LOOK_UP(getpwuid_r, uid_t, struct passwd)
LOOK_UP(getpwnam_r, const char *, struct passwd)
LOOK_UP(getgrgid_r, gid_t, struct group)
LOOK_UP(getgrnam_r, const char *, struct group)
