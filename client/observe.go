package client

import (
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// Event is one key's result in a call.
type Event struct {
	// Op is "get", "stat", "put", "delete" or "list". A view or a reader is a get when it is opened, and a
	// reservation or a writer is a put when it is committed. Later releases may add others.
	Op string
	// Key is a listing's prefix.
	Key string
	// Bytes of the value were read or written.
	Bytes int64
	// OneSided is whether the node never saw the call, so that its own metrics lack it.
	OneSided bool
	// Duration is shared by the keys of a batch that were under way together.
	Duration time.Duration
	Err      error
}

// WithObserver has the client tell observe of every key that it reads or writes, for metrics or
// traces. It is called before the call returns, on the caller's goroutine, so it must be quick and safe for concurrent use.
func WithObserver(observe func(Event)) Option {
	return func(o *options) { o.observer = observe }
}

// observer is the function of [WithObserver]. It may be nil, and then costs no reading of the clock.
type observer func(Event)

// begin returns the time at which a call begins, for its report.
func (o observer) begin() (now time.Time) {
	if o != nil {
		now = time.Now()
	}
	return now
}

// report completes an event and passes it to the observer.
func (o observer) report(began time.Time, e Event) {
	if o == nil {
		return
	} else if e.Err != nil {
		e.Bytes = 0
	}
	e.Duration = time.Since(began)
	o(e)
}

// reads reports each of a group of finished reads.
func (o observer) reads(began time.Time, reads []read) {
	for i := 0; o != nil && i < len(reads); i++ {
		r := &reads[i]
		e := Event{Op: "get", Key: r.key, Bytes: int64(len(r.value)), OneSided: r.oneSided, Err: r.err}
		for _, part := range r.parts {
			e.Bytes += int64(part.N)
		}
		if r.into == intoNothing {
			e.Op = "stat"
		}
		if !errors.Is(r.err, request.ErrNotInMemory) { // GetParts tries such a read again, and reports that
			o.report(began, e)
		}
	}
}

// writes reports each of a group of finished writes.
func (o observer) writes(began time.Time, writes []write) {
	for i := 0; o != nil && i < len(writes); i++ {
		w := &writes[i]
		e := Event{Op: "put", Key: w.Key, Bytes: int64(w.size), Err: w.err}
		if w.op == opDelete {
			e.Op = "delete"
		}
		o.report(began, e)
	}
}
