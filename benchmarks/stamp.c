/* A job that notes when it began and when it ended. Usage: stamp FILE exit|kill */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    double began = now();
    int file = open(argv[1], O_WRONLY | O_APPEND | O_CREAT, 0600);
    usleep(200000);
    dprintf(file, "%f %f\n", began, now());
    if (argc > 2 && argv[2][0] == 'k')
        raise(SIGKILL);
    _exit(0);
}
