/* Runs under qemu-user, and calls kernels for test_arm64.py, with which it shares the memory of their arguments.
 *
 * Usage: caller LIBRARY MEMORY_FILE ADDRESS BYTES. For each `Call` on stdin, it writes the result to stdout.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef struct {
    char name[32];
    int64_t words[24]; /* integers and pointers */
    double real;
} Call;

/* arm64 passes a double in a register of its own and lets a function ignore further arguments, so this fits all. */
#define EIGHT(type) type, type, type, type, type, type, type, type
typedef int64_t Kernel(double, EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t));
#define FROM(w) (w)[0], (w)[1], (w)[2], (w)[3], (w)[4], (w)[5], (w)[6], (w)[7]

int omp_get_thread_num(void) { return 0; } /* Debian has no OpenMP runtime for Clang to cross-compile with */

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    void *address = (void *)atol(argv[3]);
    int memory = open(argv[2], O_RDWR);
    if (!library || mmap(address, atol(argv[4]), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory, 0) != address)
        return 1;
    Call call;
    while (fread(&call, sizeof call, 1, stdin)) {
        Kernel *kernel = (Kernel *)dlsym(library, call.name);
        int64_t result = kernel(call.real, FROM(call.words), FROM(call.words + 8), FROM(call.words + 16));
        fwrite(&result, sizeof result, 1, stdout);
        fflush(stdout);
    }
}
