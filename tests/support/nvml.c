/* A stand-in for libnvidia-ml.so.1. It reads the machine at every call from the folder $FAKE_NVML, or
 * else from /var/lib/nvml.
 *
 *   count, driver     the number of GPUs, and the driver's version
 *   error             every call fails with this code
 *   hang              every call blocks while this exists, and first adds its pid to "hung"
 *   timed             while this exists, each call costs the processor time that it did on an H100
 *   N/FIELD           one figure of GPU N; without the file, the figure is not supported
 *   N/error           every call on GPU N fails with this code
 *   N/compute/PID     a process and its bytes, listed while it lives; likewise graphics and mps. A process that
 *                     is in both compute and graphics is C+G, and its memory counts once
 *   N/fabric          the fabric's state, 0 to 3; N/fabric_status is its error, and N/switch_links a count
 *   N/compute_mode    0 Default, 2 Prohibited or 3 Exclusive_Process
 *   N/persistent      1 while persistence mode is on
 *   N/linkK           the bus at the far end of NVLink K; N/ancestorM is the PCIe level towards GPU M
 *   N/sliceK          the N of the folder that describes its MIG slice K
 *   N/xid             an Xid, delivered once, and only to a process that has registered
 *   N/limits/INODE    the hard and the soft limit of the cgroup whose folder has that inode. Without N/limits, limits
 *                     are not supported. Setting one fails with the code in N/limit_error, blocks while N/limit_hang
 *                     exists, after it has taken effect, and has no effect while N/limit_ignored exists
 *
 * -DNEWEST=1 or 2 leaves out the symbols of later drivers. -DWIDE gives the _v3 lists the longer
 * entries of drivers 535.43 to 535.85. -DUPGRADED is a library newer than the kernel's module, which refuses to
 * start while the file "old_module" exists.
 */
#include <sys/stat.h>
#include <time.h>

#include "machine.h"

#ifndef NEWEST
#define NEWEST 3
#endif

enum { NOT_FOUND = 6, TIMEOUT = 10, VERSION_MISMATCH = 18 };
enum { XID_EVENT = 8, SWITCH_LINKS_FIELD = 147, RECOVERY_FIELD = 230 };
/* In microseconds, as measured with driver 580. The other calls took 30 or less, as reading their files does here. */
enum { ENERGY_TIME = 3300, MIG_MODE_TIME = 400, RETIRED_PAGES_TIME = 400, COMPUTE_LIST_TIME = 150 };

static u64 processor_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

/* The real calls do not sleep: they cost as much processor time as they take. */
static void spend(u64 microseconds) {
    if (access(path(0, "timed"), F_OK) != 0) return;
    for (u64 end = processor_time() + microseconds; processor_time() < end;) continue;
}

static int health(Device device) {
    u64 code = OK;
    if (access(path(0, "hang"), F_OK) == 0) {
        FILE *log = fopen(path(0, "hung"), "a");
        fprintf(log, "%d\n", getpid());
        fclose(log);
        while (access(path(0, "hang"), F_OK) == 0) usleep(10000);
    }
    if (number(0, "error", &code) != OK && device) number(device, "error", &code);
    return code;
}

static int text(Device device, const char *name, char *out, unsigned size) {
    int result = health(device);
    return result ? result : slurp(path(device, name), out, size);
}

static int figure(Device device, const char *name, unsigned *out) {
    u64 value = 0;
    int result = health(device);
    if (result == OK) result = number(device, name, &value);
    *out = value;
    return result;
}

static int memory(Device device, u64 *total, u64 *reserved, u64 *used) {
    int result = health(device);
    *reserved = 0;
    number(device, "reserved", reserved);
    *used = memory_in_use(device);
    return result ? result : number(device, "total", total);
}

int nvmlInitWithFlags(unsigned flags) {
#ifdef UPGRADED
    if (access(path(0, "old_module"), F_OK) == 0) return VERSION_MISMATCH;
#endif
    return health(0);
}

int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return figure(0, "count", out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { return health(*out = index + 1); }
int nvmlDeviceGetUUID(Device device, char *out, unsigned size) { return text(device, "uuid", out, size); }
int nvmlDeviceGetName(Device device, char *out, unsigned size) { return text(device, "name", out, size); }
int nvmlDeviceGetMinorNumber(Device device, unsigned *out) { return figure(device, "minor", out); }
int nvmlDeviceGetComputeMode(Device device, unsigned *out) { return figure(device, "compute_mode", out); }
int nvmlDeviceGetPersistenceMode(Device device, unsigned *out) { return figure(device, "persistent", out); }

/* NVIDIA's header says that a GPU in MIG mode does not support this. */
int nvmlDeviceGetUtilizationRates(Device device, unsigned *out) {
    u64 mig = 0;
    int result = figure(device, "utilization", out);
    return result == OK && number(device, "mig", &mig) == OK && mig ? NOT_SUPPORTED : result;
}

int nvmlDeviceGetMemoryInfo(Device device, u64 out[3]) {
    u64 reserved;
    int result = memory(device, &out[0], &reserved, &out[2]);
    out[2] += reserved;
    out[1] = out[0] - out[2];
    return result;
}

#define LIST(function, kind, size)                                        \
    int function(Device device, unsigned *room, char *entries) {          \
        int result = health(device);                                      \
        if (strcmp(kind, "compute") == 0) spend(COMPUTE_LIST_TIME);       \
        return result ? result : list(device, kind, room, entries, size, NULL); \
    }
#define LISTS(suffix, size)                                               \
    LIST(nvmlDeviceGetComputeRunningProcesses##suffix, "compute", size)   \
    LIST(nvmlDeviceGetGraphicsRunningProcesses##suffix, "graphics", size) \
    LIST(nvmlDeviceGetMPSComputeRunningProcesses##suffix, "mps", size)

LISTS(, 16)

int nvmlDeviceGetTotalEnergyConsumption(Device device, u64 *out) {
    spend(ENERGY_TIME);
    return number(device, "energy", out);
}

int nvmlDeviceGetRetiredPagesPendingStatus(Device device, unsigned *out) {
    spend(RETIRED_PAGES_TIME);
    return figure(device, "retiring", out);
}

static int numbered(Device device, const char *name, unsigned number, unsigned *out) {
    char file[32];
    snprintf(file, sizeof file, "%s%u", name, number);
    return figure(device, file, out);
}

struct pci { char legacy[16]; unsigned domain, bus, device; };
int nvmlDeviceGetPciInfo_v3(Device device, struct pci *out) { return figure(device, "bus", &out->bus); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device d, unsigned k, struct pci *out) { return numbered(d, "link", k, &out->bus); }
int nvmlDeviceGetTopologyCommonAncestor(Device a, Device b, unsigned *out) { return numbered(a, "ancestor", b - 1, out); }
int nvmlDeviceGetCpuAffinity(Device device, unsigned words, u64 *out) { return number(device, "cpus", out); }
int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *out) { return *out = 7, health(device); }

int nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *out) {
    int result = numbered(device, "link", link, out);
    return *out = 1, result;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned slot, Device *out) {
    unsigned folder;
    if (numbered(device, "slice", slot, &folder) != OK) return NOT_FOUND;
    return *out = folder + 1, OK;
}

static unsigned registered; /* one bit for each GPU */
int nvmlEventSetCreate(void **out) { return *out = &registered, OK; }
int nvmlDeviceGetSupportedEventTypes(Device device, u64 *out) { return *out = XID_EVENT, health(device); }

int nvmlDeviceRegisterEvents(Device device, u64 types, void *set) {
    registered |= (types == XID_EVENT) << (device - 1);
    return OK;
}

int nvmlEventSetWait_v2(void *set, u64 event[3], unsigned milliseconds) {
    for (Device device = 1; device <= 32; device++)
        if (registered >> (device - 1) & 1 && number(device, "xid", &event[2]) == OK) {
            event[0] = device, event[1] = XID_EVENT;
            unlink(path(device, "xid"));
            return OK;
        }
    return TIMEOUT;
}

#if NEWEST >= 2
LISTS(_v2, 24)

int nvmlDeviceGetMigMode(Device device, unsigned *now, unsigned *pending) {
    spend(MIG_MODE_TIME);
    return figure(device, "mig", now);
}
#endif

#if NEWEST >= 3
#ifdef WIDE
LISTS(_v3, 32)
#else
LISTS(_v3, 24)
#endif

int nvmlDeviceGetNumaNodeId(Device device, unsigned *out) { return figure(device, "numa", out); }

int nvmlDeviceGetRemappedRows(Device device, unsigned *mild, unsigned *grave, unsigned *pending, unsigned *failed) {
    figure(device, "remap_failed", failed);
    return figure(device, "remap_pending", pending);
}

struct field { unsigned id, scope; u64 time, latency; unsigned type, result, value, unused; };

int nvmlDeviceGetFieldValues(Device device, int count, struct field *field) {
    for (; count--; field++) {
        field->result = NOT_SUPPORTED;
        if (field->id == RECOVERY_FIELD) field->result = figure(device, "recovery", &field->value);
        if (field->id == SWITCH_LINKS_FIELD) field->result = figure(device, "switch_links", &field->value);
    }
    return health(device);
}

struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };

int nvmlDeviceGetGpuFabricInfo(Device device, struct fabric *out) {
    unsigned state;
    int result = figure(device, "fabric", &state);
    figure(device, "fabric_status", &out->status);
    out->state = state;
    return result;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *out) {
    char known[96];
    for (*out = 1; text(*out, "uuid", known, sizeof known) == OK; ++*out)
        if (strcmp(known, uuid) == 0) return OK;
    return NOT_FOUND;
}

struct limits { const char *cgroup; u64 soft, hard; };

static int limit_file(Device device, const char *cgroup, char name[64]) {
    char members[4096];
    struct stat folder;
    if (access(path(device, "limits"), F_OK) != 0) return NOT_SUPPORTED;
    snprintf(members, sizeof members, "%s/cgroup.procs", cgroup);
    if (access(members, F_OK) != 0 || stat(cgroup, &folder) != 0) return NOT_FOUND;
    snprintf(name, 64, "limits/%llu", (u64)folder.st_ino);
    return health(device);
}

int nvmlDeviceSetMemoryLimits_v1(Device device, struct limits *limits) {
    char name[64];
    u64 result = limit_file(device, limits->cgroup, name);
    number(device, "limit_error", &result);
    if (result != OK || access(path(device, "limit_ignored"), F_OK) == 0) return result;
    FILE *file = fopen(path(device, name), "w");
    fprintf(file, "%llu %llu", limits->hard, limits->soft);
    fclose(file);
    while (access(path(device, "limit_hang"), F_OK) == 0) usleep(10000);
    return OK;
}

int nvmlDeviceGetMemoryLimits_v1(Device device, struct limits *out) {
    char name[64];
    int result = limit_file(device, out->cgroup, name);
    out->soft = 0, out->hard = ~0ULL;
    if (result == OK) number(device, name, &out->hard);
    return result;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, u64 out[5]) {
    int result = memory(device, &out[1], &out[2], &out[4]);
    out[3] = out[1] - out[2] - out[4];
    return result;
}
#endif
