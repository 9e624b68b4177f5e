// Runs the threads of a workgroup in turns, each as far as its next barrier.
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 256 << 10 };

static char stacks[MOST_THREADS][STACK_BYTES];
static ucontext_t scheduler, fibers[MOST_THREADS];
static void (*body)(unsigned);
static unsigned current, running, exchanged[MOST_THREADS];
static int is_done[MOST_THREADS];

static void start(void) {
    body(current);
    is_done[current] = 1;
    running--;
}

void run_workgroup(void (*thread)(unsigned), unsigned threads) {
    body = thread;
    for (unsigned n = 0; n < threads; n++) {
        getcontext(&fibers[n]);
        fibers[n].uc_stack = (stack_t){.ss_sp = stacks[n], .ss_size = STACK_BYTES};
        fibers[n].uc_link = &scheduler;
        makecontext(&fibers[n], start, 0);
        is_done[n] = 0;
    }
    for (running = threads; running;) {
        for (current = 0; current < threads; current++) {
            if (!is_done[current]) swapcontext(&scheduler, &fibers[current]);
        }
    }
}

void wait_for_workgroup(void) { swapcontext(&fibers[current], &scheduler); }

unsigned shuffle_xor(unsigned word, unsigned mask) {
    exchanged[current] = word;
    wait_for_workgroup();
    word = exchanged[current ^ mask];
    wait_for_workgroup();
    return word;
}
