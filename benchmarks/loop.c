// The chunked pattern with no profiler: the same calls, and a clock read at each end alone.
// Usage: loop MODEL CHUNK_BYTES PASSES, with "offset bytes" of each tensor on standard input. Prints each pass's seconds.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

int hipSetDevice(int), hipStreamCreateWithFlags(void **, unsigned), hipMalloc(void **, size_t), hipFree(void *);
int hipMemcpyWithStream(void *, const void *, size_t, int, void *);

static struct { size_t offset, bytes; void *device; } tensors[1 << 16];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    size_t count = 0, chunk = argc == 4 ? atol(argv[2]) : 0;
    void *stream;
    while (scanf("%zu %zu", &tensors[count].offset, &tensors[count].bytes) == 2) count++;
    if (!chunk || hipSetDevice(0) || hipStreamCreateWithFlags(&stream, 1)) return 1;
    for (int pass = 0; pass < atoi(argv[3]); pass++) {
        struct stat status;
        double start = now();
        int file = open(argv[1], O_RDONLY);
        if (fstat(file, &status)) return 1;
        char *data = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0);
        for (size_t i = 0; i < count; i++) {
            if (hipMalloc(&tensors[i].device, tensors[i].bytes)) return 1;
            for (size_t at = 0; at < tensors[i].bytes; at += chunk) {
                size_t size = tensors[i].bytes - at < chunk ? tensors[i].bytes - at : chunk;
                if (hipMemcpyWithStream((char *)tensors[i].device + at, data + tensors[i].offset + at, size, 1, stream)) return 1;
            }
        }
        printf("%.9f\n", now() - start);
        for (size_t i = 0; i < count; i++) hipFree(tensors[i].device);
        munmap(data, status.st_size);
        close(file);
    }
}
