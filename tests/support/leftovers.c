/* The native exit handlers of leftovers.py. Python has ended by the time that they run. */

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_ORDERS 1024

static const char *orders_for_unloading[MOST_ORDERS];
static int count;

/* An order is empty, the word "abort", or a line to write down. */
void obey(const char *order) {
    if (!*order)
        return;
    if (!strcmp(order, "abort"))
        abort();
    int file = open(getenv("NOTES_FILE"), O_WRONLY | O_APPEND);
    if (write(file, order, strlen(order)) < 0)
        abort();
    close(file);
}

void obey_on_exit(int status, const char *order) { obey(order); }

void obey_when_unloaded(const char *order) { orders_for_unloading[count++] = order; }

__attribute__((destructor)) static void unload(void) {
    while (count)
        obey(orders_for_unloading[--count]);
}
