package main

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/kvstore"
)

// uploads keeps parallel copies from failing only because they take each other's room. The client
// resolves that by itself, except for values that are too large for it to take back from a node.
// Those keep their room until they give up, and only the file can supply their bytes again.
type uploads struct {
	// running is held for reading by a copy that runs beside others, and for writing by one that runs alone.
	running sync.RWMutex
	// crowded is set once a copy has found no room beside the others. Later ones then run alone.
	crowded atomic.Bool
}

// run calls upload, and calls it again, alone, if it finds the store full beside other copies.
func (u *uploads) run(progress io.Writer, upload func(progress io.Writer) error) error {
	counter := &rewindableProgress{total: progress}
	if !u.crowded.Load() {
		u.running.RLock()
		err := upload(counter)
		u.running.RUnlock()
		if !errors.Is(err, kvstore.ErrFull) {
			return err
		}
		u.crowded.Store(true)
		counter.position = 0
	}
	u.running.Lock()
	defer u.running.Unlock()
	return upload(counter)
}

// rewindableProgress counts each byte of one file once, however often the file is read.
type rewindableProgress struct {
	total             io.Writer
	position, counted int64
}

func (r *rewindableProgress) Write(p []byte) (int, error) {
	repeated := min(r.counted-r.position, int64(len(p)))
	r.position += int64(len(p))
	r.counted = max(r.counted, r.position)
	_, err := r.total.Write(p[repeated:])
	return len(p), err
}
