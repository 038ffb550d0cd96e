/* The AVX-512 kernels, with the products of many rows on Intel's matrix unit. */
#include <sys/syscall.h>
#include <unistd.h>

#define MATRIX_ROWS 16 /* that a tile register holds */
#define RUN_INPUTS 64  /* in each of those rows */
#include "avx512.c"

/* Linux kills a process that uses the tile registers without asking. Returns whether this one may. */
int request_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
