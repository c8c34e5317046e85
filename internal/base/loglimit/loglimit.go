// Package loglimit keeps a repeated event from flooding a log.
//
// Records are of one kind if they have the same level, message and subject. The subject is the values of a few
// chosen attributes, such as the node that a record is about. Within a period, the first records of each kind are
// logged and the rest are counted. When the period ends, the last record of each such kind is logged with the count.
//
// Lock order: limiter.ending, then limiter.mu. The next handler is never called with mu held, so a slow log does not
// block counting.
package loglimit

import (
	"context"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync"
	"time"
)

const (
	period = 10 * time.Second
	// burst is how many records of one kind are logged in a period.
	burst = 5
	// maxKinds is enough for two events about each node of the largest cluster. Once a period has seen that many
	// kinds, new ones are counted without their subject, and after maxMessages more, all new ones are counted as a
	// single kind. That bounds both the memory and the size of the log.
	maxKinds    = 8192
	maxMessages = 256
)

// omittedKey names the attribute that says how many records of a kind were left out. It is added to the last one.
const omittedKey = "omitted"

// Handler is a [slog.Handler] that limits which records reach the next handler. Handlers that are derived from it
// with WithAttrs or WithGroup share its counts.
type Handler struct {
	// Handler is the next handler. It alone decides which levels are enabled.
	slog.Handler
	limiter *limiter
	// subject is the sum of the hashes of the subject attributes given to [Handler.WithAttrs].
	subject uint64
}

// New returns a handler in front of next. subjectKeys names the attributes that make records distinct events.
func New(next slog.Handler, subjectKeys ...string) *Handler {
	return &Handler{Handler: next, limiter: &limiter{subjectKeys: subjectKeys, seed: maphash.MakeSeed()}}
}

// WithAttrs implements [slog.Handler].
func (h *Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	subject := h.subject
	for _, attr := range attrs {
		subject += h.limiter.hash(attr)
	}
	return &Handler{h.Handler.WithAttrs(attrs), h.limiter, subject}
}

// WithGroup implements [slog.Handler].
func (h *Handler) WithGroup(name string) slog.Handler {
	return &Handler{h.Handler.WithGroup(name), h.limiter, h.subject}
}

// Handle implements [slog.Handler].
func (h *Handler) Handle(ctx context.Context, record slog.Record) error {
	k := kind{record.Level, record.Message, h.subject}
	for attr := range record.Attrs {
		k.subject += h.limiter.hash(attr)
	}
	if !h.limiter.allow(k, record, h.Handler) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

// Flush ends the period now, and returns once its counts are logged. It stops the timer, so the handler
// writes nothing more until it is given another record.
func (h *Handler) Flush() { h.limiter.endPeriod() }

// kind identifies the records that count as repeats of each other. subject is a sum of hashes, so the order of the
// attributes does not matter.
type kind struct {
	level   slog.Level
	message string
	subject uint64
}

// tally counts the records of one kind in a period.
type tally struct {
	count int
	// last is the latest record past the burst, and to is the handler that it was meant for.
	last slog.Record
	to   slog.Handler
}

// limiter has the counts that a handler shares with the handlers derived from it. The first record starts a period.
type limiter struct {
	subjectKeys []string
	seed        maphash.Seed
	// ending is held while a period's counts are logged, so that Flush waits for a timer that has already fired.
	ending sync.Mutex

	// mu guards the period's tallies and the timer that ends it. Both are nil between periods.
	mu      sync.Mutex
	tallies map[kind]*tally
	timer   *time.Timer
}

// hash returns what attr adds to a subject, which is 0 unless its key is a subject key. An error adds nothing either:
// its text often contains a port or a file name, which would make every repeat look new.
func (l *limiter) hash(attr slog.Attr) uint64 {
	if !slices.Contains(l.subjectKeys, attr.Key) {
		return 0
	}
	value := attr.Value.Resolve()
	if _, isError := value.Any().(error); isError {
		return 0
	}
	return maphash.Comparable(l.seed, [2]string{attr.Key, value.String()})
}

// allow counts a record, and reports whether to log it now.
func (l *limiter) allow(k kind, record slog.Record, to slog.Handler) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tallies == nil {
		l.tallies = map[kind]*tally{}
		l.timer = time.AfterFunc(period, l.endPeriod)
	}
	if l.tallies[k] == nil && len(l.tallies) >= maxKinds {
		k.subject = 0
	}
	if l.tallies[k] == nil && len(l.tallies) >= maxKinds+maxMessages {
		k = kind{}
	}
	t := l.tallies[k]
	if t == nil {
		t = new(tally)
		l.tallies[k] = t
	}
	t.count++
	if t.count <= burst {
		return true
	}
	t.last, t.to = record.Clone(), to
	return false
}

// endPeriod logs the last record of each kind that went past the burst, with the number of records left out.
func (l *limiter) endPeriod() {
	l.ending.Lock()
	defer l.ending.Unlock()
	for _, t := range l.takeOverflows() {
		if t.count > burst+1 {
			t.last.AddAttrs(slog.Int(omittedKey, t.count-burst-1))
		}
		_ = t.to.Handle(context.Background(), t.last) // A failure to log has nowhere to be reported.
	}
}

// takeOverflows resets the limiter for the next period, and returns the tallies that went past the burst, oldest first.
func (l *limiter) takeOverflows() (overflows []*tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer != nil {
		l.timer.Stop()
	}
	for _, t := range l.tallies {
		if t.count > burst {
			overflows = append(overflows, t)
		}
	}
	l.tallies, l.timer = nil, nil
	slices.SortFunc(overflows, func(a, b *tally) int { return a.last.Time.Compare(b.last.Time) })
	return overflows
}
