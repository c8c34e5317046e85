// Asks UCT, the layer below UCP, what a NIC can do.
#ifndef REMOTEDRAM_UCX_PROBE_H
#define REMOTEDRAM_UCX_PROBE_H

#include <stdbool.h>
#include <uct/api/uct.h>

// Reports whether a memory domain can register memory that is exported as a dma-buf.
bool rd_takes_dmabuf(const uct_md_attr_t *attributes);
// Opens an interface just to ask whether it raises an event when a message arrives. Returns false if it cannot.
bool rd_raises_events(uct_md_h md, const char *transport, const char *device);

#endif
