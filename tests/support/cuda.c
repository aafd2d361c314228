/* A stand-in for libcuda.so.1, with the checkpoint calls of driver 580. It reads the same folder as nvml.c, and
 * writes N/compute/PID there, so that NVML shows what it does.
 *
 * cuInit starts a thread that listens at cuda/processes/PID. A checkpoint call is a message to that thread, which
 * serves one at a time. So a stopped target hangs its callers, and a caller's death does not stop the work.
 *
 * GPU memory is a sparse file with no name. Checkpoint moves it into anonymous memory, and Restore moves it back.
 * An allocation of a gigabyte or more that was never written is left out of that, so a test can fill a card for free.
 *
 * NAME is an ordinary call, such as cuMemAlloc_v2, or the last part of a checkpoint call, such as Lock.
 *
 *   timed                    Checkpoint and Restore take as long as they did on an H100
 *   N/node                   the path of GPU N's device node, which cuInit and Restore must be allowed to open
 *   cuda/delay-NAME          it takes this many milliseconds
 *   cuda/fail-NAME           it fails with this code
 *   cuda/hold-NAME-MOMENT    it waits while this exists, and first adds a line to held-NAME-MOMENT. The file holds
 *                            the target's pid, or 0 for any. The moment is "before" the work, "midway" through the
 *                            memory, or "after" the work. The name "any" stands for every checkpoint call
 *   cuda/corrupt             Restore changes a byte
 *   cuda/calls               a line for the start of each checkpoint call, and one for its result
 *
 * -DNEWEST=1 or 2 leaves out the checkpoint calls.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>

#include "machine.h"

#ifndef NEWEST
#define NEWEST 3
#endif

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    UNSUPPORTED = 801,
};
enum { RUNNING, LOCKED, CHECKPOINTED };
enum { MAX_GPUS = 32, MAX_BLOCKS = 256, PAGE = 4096, CHUNK = 1 << 20, GIB = 1 << 30, ARGUMENT_SIZE = 64 };
/* In milliseconds, fitted to measurements with driver 580. */
enum { CHECKPOINT_TIME = 200, CHECKPOINT_TIME_PER_GIB = 810, RESTORE_TIME = 250, RESTORE_TIME_PER_GIB = 290 };

struct block { u64 address, size; Device gpu; int written, managed; char *saved; }; /* unused if its size is 0 */
struct request { char name[32]; int caller; unsigned timeout; u64 id; };
struct reply { int result, value; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int started, forked, state, calls_under_way, restore_failed;
static int listener = -1, connection = -1, gpu_memory = -1;
static Device visible[MAX_GPUS];
static int visible_count, has_context[MAX_GPUS + 1];
static __thread Device current;
static struct block blocks[MAX_BLOCKS];
static u64 next_address = PAGE; /* an address is an offset into gpu_memory */

#define EACH_BLOCK(block) for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++)

/* What a test controls. */

static u64 setting(const char *kind, const char *name) {
    char file[96];
    u64 value = 0;
    snprintf(file, sizeof file, "cuda/%s-%s", kind, name);
    number(0, file, &value);
    return value;
}

static int exists(const char *name) { return access(path(0, name), F_OK) == 0; }

static void sleep_for(u64 microseconds) {
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (microseconds && nanosleep(&left, &left) != 0) continue;
}

static void append(const char *name, const char *line) {
    int file = open(path(0, name), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0) return;
    if (write(file, line, strlen(line)) < 0) perror(name);
    close(file);
}

static void gate(const char *name, const char *moment, int target, int caller) {
    char hold[96], held[96], line[32];
    u64 wanted;
    snprintf(hold, sizeof hold, "cuda/hold-%s-%s", name, moment);
    if (number(0, hold, &wanted) != OK || (wanted && wanted != target)) return;
    snprintf(held, sizeof held, "cuda/held-%s-%s", name, moment);
    snprintf(line, sizeof line, "%d %d\n", target, caller);
    append(held, line);
    while (exists(hold)) sleep_for(5000);
}

static void log_result(const struct request *request, int result) {
    char line[96];
    snprintf(line, sizeof line, "end %d.%llu %d\n", request->caller, request->id, result);
    append("cuda/calls", line);
}

/* The GPUs. */

static int may_open(Device gpu) {
    char node[4096];
    if (slurp(path(gpu, "node"), node, sizeof node) != OK) return 1;
    int file = open(node, O_RDONLY | O_CLOEXEC);
    if (file < 0) return errno != EPERM; /* no driver answers a test's node, so ENXIO is the best case */
    close(file);
    return 1;
}

static int is_named(Device gpu, const char *name) {
    char uuid[64];
    if (name[0] >= '0' && name[0] <= '9') return atoi(name) == gpu - 1;
    return slurp(path(gpu, "uuid"), uuid, sizeof uuid) == OK && strncmp(uuid, name, strlen(name)) == 0;
}

static void find_gpus(void) {
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES"), *leased = getenv("GPUD_GPUS");
    char names[2048], *rest;
    u64 count = 0;
    number(0, "count", &count);
    /* Behind a fence CUDA_VISIBLE_DEVICES counts from 0, and only GPUD_GPUS says which GPUs those are. */
    if (leased && *leased && !(wanted && !*wanted)) wanted = leased;
    visible_count = 0;
    if (!wanted) {
        for (Device gpu = 1; gpu <= count && gpu <= MAX_GPUS; gpu++)
            if (may_open(gpu)) visible[visible_count++] = gpu;
        return;
    }
    snprintf(names, sizeof names, "%s", wanted);
    for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
        for (Device gpu = 1; gpu <= count && gpu <= MAX_GPUS && visible_count < MAX_GPUS; gpu++)
            if (is_named(gpu, name) && may_open(gpu)) visible[visible_count++] = gpu;
}

static u64 room_on(Device gpu) {
    u64 total = 0, reserved = 0, used = memory_in_use(gpu);
    number(gpu, "total", &total);
    number(gpu, "reserved", &reserved);
    return total > reserved + used ? total - reserved - used : 0;
}

static u64 own_memory_on(Device gpu) {
    u64 sum = 0;
    EACH_BLOCK(block) if (block->gpu == gpu) sum += block->size;
    return sum;
}

static void tell_nvml(int is_listed) {
    for (Device gpu = 1; gpu <= MAX_GPUS; gpu++) {
        char name[64], entry[4096], draft[4096];
        if (!has_context[gpu]) continue;
        snprintf(name, sizeof name, "compute/%d", getpid());
        strcpy(entry, path(gpu, name));
        if (!is_listed) {
            unlink(entry);
            continue;
        }
        snprintf(name, sizeof name, "compute/draft-%d", getpid());
        strcpy(draft, path(gpu, name));
        FILE *out = fopen(draft, "we");
        if (!out) continue; /* the test has ended */
        fchmod(fileno(out), 0644);
        fprintf(out, "%llu", own_memory_on(gpu));
        fclose(out);
        rename(draft, entry);
    }
}

static void discard(u64 address, u64 size) {
    fallocate(gpu_memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, address, size);
}

/* The thread in the target. */

static void set_state(int next) {
    pthread_mutex_lock(&mutex);
    state = next;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

static int lock(unsigned timeout) {
    struct timespec deadline;
    int timed_out = 0;
    clock_gettime(CLOCK_REALTIME, &deadline);
    u64 nanoseconds = deadline.tv_nsec + timeout * 1000000ULL;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;

    set_state(LOCKED); /* no new call starts while this waits for those under way */
    pthread_mutex_lock(&mutex);
    while (calls_under_way && !timed_out) {
        if (timeout)
            timed_out = pthread_cond_timedwait(&changed, &mutex, &deadline) == ETIMEDOUT;
        else
            pthread_cond_wait(&changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
    if (!timed_out) return OK;
    set_state(RUNNING);
    return NOT_READY;
}

static int is_moved(const struct block *block) { return block->size && (block->written || block->size < GIB); }

static void save_chunk(struct block *block, u64 offset, u64 size) {
    if (pread(gpu_memory, block->saved + offset, size, block->address + offset) != size) abort();
    discard(block->address + offset, size);
}

static void restore_chunk(struct block *block, u64 offset, u64 size) {
    if (offset + size == block->size && exists("cuda/corrupt")) block->saved[block->size - 1] ^= 1;
    if (pwrite(gpu_memory, block->saved + offset, size, block->address + offset) != size) abort();
    munmap(block->saved + offset, size);
}

/* Spreads the call's time over the chunks, so that RssAnon shows its progress. */
static void move_memory(const struct request *request, void move(struct block *, u64, u64), u64 fixed, u64 per_gib) {
    u64 in_use = 0, chunks = 0, done = 0, microseconds = 1000 * setting("delay", request->name);
    EACH_BLOCK(block) {
        in_use += block->size;
        if (is_moved(block)) chunks += (block->size + CHUNK - 1) / CHUNK;
    }
    if (exists("timed")) microseconds += 1000 * (fixed + per_gib * in_use / GIB);
    if (!chunks) {
        gate(request->name, "midway", getpid(), request->caller);
        sleep_for(microseconds);
    }
    EACH_BLOCK(block) {
        for (u64 offset = 0; is_moved(block) && offset < block->size; offset += CHUNK) {
            if (done++ == chunks / 2) gate(request->name, "midway", getpid(), request->caller);
            sleep_for(microseconds / chunks);
            move(block, offset, block->size - offset < CHUNK ? block->size - offset : CHUNK);
        }
    }
}

static int checkpoint(const struct request *request) {
    EACH_BLOCK(block) if (block->managed) return UNSUPPORTED;
    EACH_BLOCK(block) {
        if (!is_moved(block)) continue;
        block->saved = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block->saved == MAP_FAILED) return OUT_OF_MEMORY;
        madvise(block->saved, block->size, MADV_NOHUGEPAGE);
    }
    move_memory(request, save_chunk, CHECKPOINT_TIME, CHECKPOINT_TIME_PER_GIB);
    tell_nvml(0);
    set_state(CHECKPOINTED);
    return OK;
}

static int obstacle_to_restore(void) {
    for (Device gpu = 1; gpu <= MAX_GPUS; gpu++) {
        u64 persistent = 0;
        if (!has_context[gpu]) continue;
        number(gpu, "persistent", &persistent);
        if (!persistent) return NOT_INITIALIZED;
        if (!may_open(gpu)) return UNSUPPORTED;
        if (own_memory_on(gpu) > room_on(gpu)) return OUT_OF_MEMORY;
    }
    return setting("fail", "Restore");
}

/* Only a lack of room is known to be final on a real GPU. Here every failure is, which is the worst case. */
static int restore(const struct request *request) {
    if (restore_failed) return OPERATING_SYSTEM;
    int result = obstacle_to_restore();
    if (result != OK) {
        restore_failed = 1;
        return result;
    }
    tell_nvml(1);
    move_memory(request, restore_chunk, RESTORE_TIME, RESTORE_TIME_PER_GIB);
    set_state(LOCKED);
    return OK;
}

static int has_any_context(void) {
    for (Device gpu = 1; gpu <= MAX_GPUS; gpu++)
        if (has_context[gpu]) return 1;
    return 0;
}

static int carry_out(const struct request *request, int *value) {
    const char *name = request->name;
    if (strcmp(name, "Restore") == 0) return state == CHECKPOINTED ? restore(request) : ILLEGAL_STATE;
    int failure = setting("fail", name);
    if (strcmp(name, "Checkpoint") == 0 && !failure) return state == LOCKED ? checkpoint(request) : ILLEGAL_STATE;
    sleep_for(1000 * setting("delay", name));
    if (failure) return failure;
    if (strcmp(name, "Lock") == 0) return state == RUNNING ? lock(request->timeout) : ILLEGAL_STATE;
    if (strcmp(name, "Unlock") == 0) {
        if (state != LOCKED) return ILLEGAL_STATE;
        set_state(RUNNING);
        return OK;
    }
    if (strcmp(name, "GetState") == 0) {
        *value = state;
        return OK;
    }
    *value = gettid();
    return has_any_context() ? OK : NOT_INITIALIZED;
}

static void *serve(void *unused) {
    while ((connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
        struct request request;
        struct reply reply = {0};
        if (recv(connection, &request, sizeof request, MSG_WAITALL) == sizeof request) {
            gate("any", "before", getpid(), request.caller);
            gate(request.name, "before", getpid(), request.caller);
            reply.result = carry_out(&request, &reply.value);
            log_result(&request, reply.result);
            send(connection, &reply, sizeof reply, MSG_NOSIGNAL);
        }
        int finished = connection;
        connection = -1;
        close(finished);
    }
    return NULL;
}

static struct sockaddr_un address_of(int pid) {
    struct sockaddr_un address = {AF_UNIX};
    char name[64];
    snprintf(name, sizeof name, "cuda/processes/%d", pid);
    const char *file = path(0, name);
    if (strlen(file) >= sizeof address.sun_path) abort();
    strcpy(address.sun_path, file);
    return address;
}

/* A forked child, such as a loader's worker, cannot use CUDA and cannot be checkpointed. */
static void forget_in_child(void) {
    if (forked) return;
    close(listener);
    close(connection);
    close(gpu_memory);
    started = 0;
    forked = 1;
}

static int start(void) {
    struct sockaddr_un address = address_of(getpid());
    char file[4096];
    sigset_t all, before;
    pthread_t thread;
    find_gpus();
    if (!visible_count) return NO_DEVICE;

    strcpy(file, path(0, "cuda/processes/memory-XXXXXX"));
    if ((gpu_memory = mkostemp(file, O_CLOEXEC)) < 0) return OPERATING_SYSTEM;
    unlink(file);
    unlink(address.sun_path);
    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 128)) return OPERATING_SYSTEM;
    chmod(address.sun_path, 0666);

    sigfillset(&all); /* signals are for the program's own threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return OPERATING_SYSTEM;
    pthread_atfork(NULL, NULL, forget_in_child);
    started = 1;
    return OK;
}

/* The ordinary calls. */

/* Waits while the process is locked. Unless it fails, it takes the mutex, and `leave` must follow. */
static int enter(const char *name) {
    if (!started) return NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    while (state != RUNNING) pthread_cond_wait(&changed, &mutex);
    calls_under_way++;
    pthread_mutex_unlock(&mutex);

    gate(name, "before", getpid(), getpid());
    sleep_for(1000 * setting("delay", name));
    int failure = setting("fail", name);

    pthread_mutex_lock(&mutex);
    calls_under_way--;
    pthread_cond_broadcast(&changed);
    if (failure) pthread_mutex_unlock(&mutex);
    return failure;
}

static int leave(int result) {
    pthread_mutex_unlock(&mutex);
    return result;
}

#define ENTER()                          \
    do {                                 \
        int failure = enter(__func__);   \
        if (failure) return failure;     \
    } while (0)

static int is_visible(int device) { return device >= 0 && device < visible_count; }

int cuInit(unsigned flags) {
    if (forked) return NOT_INITIALIZED;
    gate("cuInit", "before", getpid(), getpid());
    sleep_for(1000 * setting("delay", "cuInit"));
    int failure = setting("fail", "cuInit");
    if (failure) return failure;
    pthread_mutex_lock(&mutex);
    return leave(started ? OK : start());
}

int cuDeviceGetCount(int *count) {
    ENTER();
    *count = visible_count;
    return leave(OK);
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER();
    *device = ordinal;
    return leave(is_visible(ordinal) ? OK : INVALID_DEVICE);
}

int cuDeviceGetUuid(unsigned char out[16], int device) {
    char uuid[64];
    ENTER();
    if (!is_visible(device) || slurp(path(visible[device], "uuid"), uuid, sizeof uuid)) return leave(INVALID_DEVICE);
    const char *digits = uuid + strlen("GPU-");
    for (int index = 0; index < 16; index++, digits += 2) {
        if (*digits == '-') digits++;
        if (sscanf(digits, "%2hhx", &out[index]) != 1) return leave(INVALID_DEVICE);
    }
    return leave(OK);
}

int cuDevicePrimaryCtxRetain(Device *context, int device) {
    ENTER();
    if (!is_visible(device)) return leave(INVALID_DEVICE);
    *context = visible[device];
    has_context[*context] = 1;
    tell_nvml(1);
    return leave(OK);
}

int cuCtxSetCurrent(Device context) {
    ENTER();
    if (context < 0 || context > MAX_GPUS || (context && !has_context[context])) return leave(INVALID_CONTEXT);
    current = context;
    return leave(OK);
}

int cuCtxSynchronize(void) {
    ENTER();
    return leave(current ? OK : INVALID_CONTEXT);
}

static int allocate(u64 *address, u64 size, int managed) {
    if (!current) return INVALID_CONTEXT;
    if (!size) return INVALID_VALUE;
    if (size > room_on(current)) return OUT_OF_MEMORY;
    EACH_BLOCK(block) {
        if (block->size) continue;
        u64 end = next_address + (size + PAGE - 1) / PAGE * PAGE;
        if (ftruncate(gpu_memory, end) != 0) return OUT_OF_MEMORY;
        *block = (struct block){.address = next_address, .size = size, .gpu = current, .managed = managed};
        *address = next_address;
        next_address = end;
        tell_nvml(1);
        return OK;
    }
    return OUT_OF_MEMORY;
}

int cuMemAlloc_v2(u64 *address, size_t size) {
    ENTER();
    return leave(allocate(address, size, 0));
}

int cuMemAllocManaged(u64 *address, size_t size, unsigned flags) {
    ENTER();
    return leave(allocate(address, size, 1));
}

static struct block *block_with(u64 address, u64 size) {
    EACH_BLOCK(block)
        if (block->size && address >= block->address && address + size <= block->address + block->size) return block;
    return NULL;
}

static int store(u64 address, const void *data, u64 size) {
    struct block *block = block_with(address, size);
    if (!current) return INVALID_CONTEXT;
    if (!block) return INVALID_VALUE;
    block->written = 1;
    return pwrite(gpu_memory, data, size, address) == size ? OK : OPERATING_SYSTEM;
}

int cuMemcpyHtoD_v2(u64 address, const void *data, size_t size) {
    ENTER();
    return leave(store(address, data, size));
}

int cuMemcpyDtoH_v2(void *data, u64 address, size_t size) {
    ENTER();
    if (!current) return leave(INVALID_CONTEXT);
    if (!block_with(address, size)) return leave(INVALID_VALUE);
    return leave(pread(gpu_memory, data, size, address) == size ? OK : OPERATING_SYSTEM);
}

int cuMemsetD8_v2(u64 address, unsigned char value, size_t size) {
    char bytes[16 * PAGE];
    ENTER();
    int result = block_with(address, size) ? OK : INVALID_VALUE;
    memset(bytes, value, sizeof bytes);
    for (u64 done = 0; done < size && result == OK; done += sizeof bytes)
        result = store(address + done, bytes, size - done < sizeof bytes ? size - done : sizeof bytes);
    return leave(result);
}

/* The checkpoint calls, which run in the caller. */

#if NEWEST >= 3
static int may_reach(int pid) {
    char name[32], file[64], status[4096];
    snprintf(name, sizeof name, "%d", pid);
    snprintf(file, sizeof file, "/proc/%d/status", pid);
    if (!lives(name) || slurp(file, status, sizeof status) != OK) return 0;
    const char *uids = strstr(status, "\nUid:");
    return geteuid() == 0 || (uids && strtoul(uids + strlen("\nUid:"), NULL, 10) == geteuid());
}

static struct reply exchange(int pid, const struct request *request) {
    struct sockaddr_un address = address_of(pid);
    struct reply reply = {OPERATING_SYSTEM};
    if (!may_reach(pid)) return reply;
    int target = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(target, (struct sockaddr *)&address, sizeof address) != 0) {
        reply.result = NOT_INITIALIZED;
    } else {
        send(target, request, sizeof *request, MSG_NOSIGNAL);
        while (recv(target, &reply, sizeof reply, MSG_WAITALL) < 0 && errno == EINTR) continue;
    }
    close(target);
    return reply;
}

static int is_zero(const char *bytes, size_t size) {
    for (size_t index = 0; index < size; index++)
        if (bytes[index]) return 0;
    return 1;
}

static int call(const char *name, int pid, unsigned timeout, int is_valid, int *value) {
    struct request request = {.caller = getpid(), .timeout = timeout};
    struct reply reply = {INVALID_VALUE};
    struct timespec now;
    char line[160];
    clock_gettime(CLOCK_MONOTONIC, &now);
    request.id = now.tv_sec * 1000000000ULL + now.tv_nsec;
    snprintf(request.name, sizeof request.name, "%s", name);
    snprintf(line, sizeof line, "start %d.%llu %s %d %d %u\n", getpid(), request.id, name, pid, getpid(), geteuid());
    append("cuda/calls", line);

    if (is_valid) reply = exchange(pid, &request);
    log_result(&request, reply.result); /* the target has logged it too, if the call got that far */
    gate(name, "after", pid, getpid());
    if (value && reply.result == OK) *value = reply.value;
    return reply.result;
}

static int call_with_zeros(const char *name, int pid, const char *arguments) {
    return call(name, pid, 0, !arguments || is_zero(arguments, ARGUMENT_SIZE), NULL);
}

int cuCheckpointProcessGetState(int pid, int *out) { return call("GetState", pid, 0, out != NULL, out); }

int cuCheckpointProcessGetRestoreThreadId(int pid, int *out) {
    return call("GetRestoreThreadId", pid, 0, out != NULL, out);
}

int cuCheckpointProcessLock(int pid, const char *arguments) {
    unsigned timeout = 0;
    if (!arguments) return call("Lock", pid, 0, 1, NULL);
    memcpy(&timeout, arguments, sizeof timeout);
    return call("Lock", pid, timeout, is_zero(arguments + sizeof timeout, ARGUMENT_SIZE - sizeof timeout), NULL);
}

int cuCheckpointProcessCheckpoint(int pid, const char *zeros) { return call_with_zeros("Checkpoint", pid, zeros); }
int cuCheckpointProcessRestore(int pid, const char *zeros) { return call_with_zeros("Restore", pid, zeros); }
int cuCheckpointProcessUnlock(int pid, const char *zeros) { return call_with_zeros("Unlock", pid, zeros); }
#endif
