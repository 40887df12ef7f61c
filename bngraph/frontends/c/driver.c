/* Calls one function twice: with its arrays at the end of their pages, and at the start.
 *
 * It is compiled after the user's file, with BNGRAPH_CALL defined as the call. It reads, for each
 * argument, a length in bytes and then the bytes, and writes all the bytes back after each call.
 * If the function leaves its arrays, it exits with 100 plus the number of the nearest argument. */
#undef main
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BNGRAPH_GUARD (1L << 26)

static char *bngraph_given[BNGRAPH_COUNT];
static long bngraph_bytes[BNGRAPH_COUNT];

static void bngraph_stray(int number, siginfo_t *info, void *context) {
  for (int n = 0; n < BNGRAPH_COUNT; n++) {
    long distance = (char *)info->si_addr - bngraph_given[n];
    if (distance > -BNGRAPH_GUARD && distance < bngraph_bytes[n] + BNGRAPH_GUARD) _exit(100 + n);
  }
  signal(number, SIG_DFL);
}

int main(void) {
  char *original[BNGRAPH_COUNT];
  long page = sysconf(_SC_PAGESIZE);
  /* What the function prints must not mix with the results. */
  FILE *results = fdopen(dup(1), "wb");
  dup2(2, 1);
  struct sigaction action = {.sa_sigaction = bngraph_stray, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  sigaction(SIGBUS, &action, NULL);
  for (int n = 0; n < BNGRAPH_COUNT; n++) {
    fread(&bngraph_bytes[n], sizeof(long), 1, stdin);
    original[n] = malloc(bngraph_bytes[n] + 1);
    fread(original[n], 1, bngraph_bytes[n], stdin);
  }
  for (int at_end = 1; at_end >= 0; at_end--) {
    for (int n = 0; n < BNGRAPH_COUNT; n++) {
      long bytes = bngraph_bytes[n], room = (bytes + page - 1) / page * page;
      char *start = mmap(NULL, room + 2 * BNGRAPH_GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
      mprotect(start += BNGRAPH_GUARD, room, PROT_READ | PROT_WRITE);
      bngraph_given[n] = bytes ? memcpy(start + at_end * (room - bytes), original[n], bytes) : NULL;
    }
    BNGRAPH_CALL;
    for (int n = 0; n < BNGRAPH_COUNT; n++) fwrite(bngraph_given[n], 1, bngraph_bytes[n], results);
  }
  return fclose(results);
}
