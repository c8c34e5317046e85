package client

import (
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
)

// maxFramesAtOnce bounds the frames that one batch has in flight to one node.
const maxFramesAtOnce = 8

// inFrames runs the items of a batch on a session. bytesOf says about how much of a frame an item takes, in either
// direction. If they need several frames, it runs a frame's worth in each call of run, and several calls at once, so that the
// batch does not take a round trip for each frame. The items must not depend on each other. It returns the worst of the errors.
func inFrames[T any](s *nodeconn.Session, items []T, bytesOf func(T) int, run func([]T) error) error {
	var groups [][]T
	var start, bytes int
	for i, item := range items {
		size := bytesOf(item)
		if bytes > 0 && bytes+size > s.Inline {
			groups, start, bytes = append(groups, items[start:i]), i, 0
		}
		bytes += size
	}
	if len(groups) == 0 {
		return run(items)
	}
	groups = append(groups, items[start:])
	errs := make([]error, len(groups))
	workers := min(len(groups), maxFramesAtOnce)
	parallel.Each(workers, func(worker int) {
		for i := worker; i < len(groups); i += workers {
			errs[i] = run(groups[i])
		}
	})
	return worst(errs)
}
