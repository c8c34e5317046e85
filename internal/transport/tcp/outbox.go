package tcp

import (
	"runtime"
	"sync"
)

// outbox sends the frames of a frame connection, for any number of goroutines. It has no goroutine of its own. Whoever
// flushes while no flush is under way sends all that has been added, by anyone, until nothing is left.
//
// Neither add nor flush ever waits for the peer. If the socket is full, a new goroutine takes the flush over.
type outbox struct {
	stream *stream
	// fail ends the connection. The outbox goes on taking frames, and drops them.
	fail func(error)
	// batch is what the flush under way is sending. Only that flush touches it.
	batch []byte

	// mu guards the fields below.
	mu     sync.Mutex
	queued []byte
	// flushing is set while a flush is under way.
	flushing bool
	// backlog is not nil while that flush waits for the peer, and is closed when it ends.
	backlog chan struct{}
}

// add queues a copy of a frame, and returns how many bytes are queued.
func (o *outbox) add(slot int, frame []byte) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queued = appendFrame(roomFor(o.queued, headerSize+len(frame)), slot, frame)
	return len(o.queued)
}

// flush sees to it that the queued frames are sent. With yield, it first lets other goroutines run, so that the frames
// that they are about to add go in the same system call.
func (o *outbox) flush(yield bool) {
	o.mu.Lock()
	mine := !o.flushing && len(o.queued) > 0
	o.flushing = o.flushing || mine
	o.mu.Unlock()
	if !mine {
		return
	}
	if yield {
		runtime.Gosched()
	}
	o.drain()
}

// drain sends batches until none is left, or hands that job to a goroutine that may wait.
func (o *outbox) drain() {
	for o.nextBatch() {
		rest, err := o.stream.seal(o.batch)
		if err == nil {
			rest, err = o.stream.Socket.tryWrite(rest)
		}
		if err != nil {
			o.fail(peerGone(err))
		} else if len(rest) > 0 {
			o.beginBacklog()
			go o.drainBacklog(rest)
			return
		}
	}
}

// nextBatch makes the queued frames the batch. If there are none, it ends the flush and returns false.
func (o *outbox) nextBatch() bool {
	o.batch, o.stream.sealed = emptied(o.batch), emptied(o.stream.sealed)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.batch, o.queued = o.queued, o.batch
	o.flushing = len(o.batch) > 0
	if o.backlog != nil && !o.flushing {
		close(o.backlog)
		o.backlog = nil
	}
	return o.flushing
}

func (o *outbox) beginBacklog() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.backlog == nil {
		o.backlog = make(chan struct{})
	}
}

// drainBacklog goes on with a flush whose socket was full. Closing the socket ends its wait.
func (o *outbox) drainBacklog(rest []byte) {
	if _, err := o.stream.Socket.tcp.Write(rest); err != nil {
		o.fail(peerGone(err))
	}
	o.drain()
}

// awaitBacklog returns once no flush waits for the peer.
func (o *outbox) awaitBacklog() {
	o.mu.Lock()
	backlog := o.backlog
	o.mu.Unlock()
	if backlog != nil {
		<-backlog
	}
}
