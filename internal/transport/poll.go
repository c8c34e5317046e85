package transport

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Poll reports, without waiting, whether a descriptor has one of these events or has hung up. Go's network poller is
// edge-triggered and reports only changes, so callers use Poll to check the current state before they sleep.
func Poll(fd uintptr, events int16) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}
