/* Reads the folder that describes the machine. nvml.c and cuda.c share it, so that they agree. */
#include <dirent.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TOO_SMALL = 7 }; /* NVML's codes */
typedef unsigned long long u64;
typedef intptr_t Device; /* its index plus one; 0 is the machine itself */

static const char *path(Device device, const char *name) {
    static __thread char result[4096];
    const char *folder = getenv("FAKE_NVML") ?: "/var/lib/nvml";
    if (device)
        snprintf(result, sizeof result, "%s/%d/%s", folder, (int)device - 1, name);
    else
        snprintf(result, sizeof result, "%s/%s", folder, name);
    return result;
}

static int slurp(const char *file, char *out, unsigned size) {
    FILE *in = fopen(file, "r");
    if (!in) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, in)] = 0;
    fclose(in);
    return OK;
}

static int number(Device device, const char *name, u64 *out) {
    char text[32];
    int result = slurp(path(device, name), text, sizeof text);
    if (result == OK) *out = strtoull(text, NULL, 10);
    return result;
}

static int lives(const char *pid) {
    char file[300], stat[512];
    snprintf(file, sizeof file, "/proc/%s/stat", pid);
    return slurp(file, stat, sizeof stat) == OK && strrchr(stat, ')') && strrchr(stat, ')')[2] != 'Z';
}

/* Fills in up to `room` entries of `size` bytes, and adds the known memory to `total`. */
static int list(Device device, const char *kind, unsigned *room, char *entries, size_t size, u64 *total) {
    DIR *folder = opendir(path(device, kind));
    unsigned found = 0;
    if (!folder) return NOT_SUPPORTED;
    for (struct dirent *entry; (entry = readdir(folder));) {
        char name[300];
        u64 memory;
        snprintf(name, sizeof name, "%s/%s", kind, entry->d_name);
        if (!atoi(entry->d_name) || !lives(entry->d_name) || number(device, name, &memory) != OK) continue;
        snprintf(name, sizeof name, "compute/%s", entry->d_name);
        int counted = strcmp(kind, "compute") != 0 && access(path(device, name), F_OK) == 0;
        if (total && memory != ~0ULL && !counted) *total += memory;
        if (found < *room) {
            memset(entries + found * size, 0xff, size);
            *(unsigned *)(entries + found * size) = atoi(entry->d_name);
            *(u64 *)(entries + found * size + 8) = memory;
        }
        found++;
    }
    closedir(folder);
    int fits = found <= *room;
    *room = found;
    return fits ? OK : TOO_SMALL;
}

static u64 memory_in_use(Device device) {
    const char *kinds[] = {"compute", "graphics", "mps"};
    u64 used = 0;
    number(device, "used", &used);
    for (unsigned kind = 0, room = 0; kind < 3; kind++, room = 0) list(device, kinds[kind], &room, NULL, 0, &used);
    return used;
}
