// Package load is the load generator of `rdram bench` and of the benchmarks in bench/. It runs one kind of operation
// against a [Store] for a while, checks the bytes that come back, and reports the rate and the latency. The store may
// be remotedram or a system that it is compared with.
//
// A run fills a [Set] of keys, measures workloads on it, and verifies it. The value of a key is the same in every put,
// so a get can be checked whichever puts run beside it.
//
// The package has no locks. A Set is immutable, and each goroutine has its own [Caller].
package load

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
)

// Call is the arguments of one call to a store: a batch, or a single operation if it has one key.
type Call struct {
	// Numbers has the number of each key in its [Set].
	Numbers []int
	Keys    []string
	Values  [][]byte
}

// Store is the system being measured. Each goroutine has its own, so it need not be safe for concurrent use.
type Store interface {
	Put(context.Context, *Call) error
	// Get reads each key into its element of Values, or replaces that element with a slice of its own.
	Get(context.Context, *Call) error
}

// Caller is one goroutine's store and buffer. The buffer must fit all values of one call.
type Caller struct {
	Store
	Buffer []byte
}

// Set is a range of numbered keys. All values are the same random pattern with the key's number at both ends, so a
// value is cheap to make, and the value of a wrong key is noticed.
type Set struct {
	prefix  string
	count   int
	pattern []byte
}

// NewSet returns a set of count keys that start with prefix, whose values have size bytes. It stores nothing.
func NewSet(prefix string, count, size int) *Set {
	s := &Set{prefix, count, make([]byte, size)}
	_, _ = rand.Read(s.pattern) // never fails
	return s
}

// numberSize is the length of a key's number: 8 hex digits in the key, and 8 bytes at each end of the value.
const numberSize = 8

func (s *Set) keySize() int { return len(s.prefix) + numberSize }

// appendKey appends the key with this number. It avoids fmt, because it runs inside the measured loop.
func (s *Set) appendKey(to []byte, number int) []byte {
	to = append(to, s.prefix...)
	for shift := 4 * (numberSize - 1); shift >= 0; shift -= 4 {
		to = append(to, "0123456789abcdef"[number>>shift&15])
	}
	return to
}

// writeNumber turns any value of the set into the value of this key. A value too short for two numbers gets none.
func writeNumber(value []byte, number int) {
	if len(value) >= 2*numberSize {
		binary.LittleEndian.PutUint64(value, uint64(number))
		binary.LittleEndian.PutUint64(value[len(value)-numberSize:], uint64(number))
	}
}

// isCorrect checks a value's length and its two numbers, and with everyByte also the pattern between them.
func (s *Set) isCorrect(value []byte, number int, everyByte bool) bool {
	end := len(s.pattern) - numberSize
	if len(value) != len(s.pattern) || end < numberSize {
		return bytes.Equal(value, s.pattern)
	}
	return binary.LittleEndian.Uint64(value) == uint64(number) && binary.LittleEndian.Uint64(value[end:]) == uint64(number) &&
		(!everyByte || bytes.Equal(value[numberSize:end], s.pattern[numberSize:end]))
}

// assignValues gives each key of the call its own part of buffer.
func (s *Set) assignValues(call *Call, buffer []byte) {
	size := len(s.pattern)
	call.Values = call.Values[:0]
	for i := range call.Keys {
		call.Values = append(call.Values, buffer[i*size:][:size:size])
	}
}

// prepare copies the pattern into the first values slots of a caller's buffer, so that a put only has to write numbers.
func (s *Set) prepare(c Caller, values int) {
	for i := range values {
		copy(c.Buffer[i*len(s.pattern):], s.pattern)
	}
}

func (s *Set) put(ctx context.Context, c Caller, call *Call) error {
	s.assignValues(call, c.Buffer)
	for i, value := range call.Values {
		writeNumber(value, call.Numbers[i])
	}
	return c.Put(ctx, call)
}

func (s *Set) get(ctx context.Context, c Caller, call *Call, everyByte bool) error {
	s.assignValues(call, c.Buffer)
	if err := c.Get(ctx, call); err != nil {
		return err
	}
	for i, value := range call.Values {
		if !s.isCorrect(value, call.Numbers[i], everyByte) {
			return fmt.Errorf("key %s came back with wrong bytes", call.Keys[i])
		}
	}
	return nil
}

// batchSize returns how many values Fill and Verify move in one call: as many as the buffer fits, up to 1000.
func (s *Set) batchSize(c Caller) int { return min(max(len(c.Buffer), 1)/max(len(s.pattern), 1), 1000) }

// forEachBatch calls run for all keys of the set in order, batch keys at a time.
func (s *Set) forEachBatch(batch int, run func(*Call) error) error {
	for first := 0; first < s.count; first += batch {
		var call Call
		for number := first; number < min(first+batch, s.count); number++ {
			call.Numbers = append(call.Numbers, number)
			call.Keys = append(call.Keys, string(s.appendKey(nil, number)))
		}
		if err := run(&call); err != nil {
			return err
		}
	}
	return nil
}

// Fill puts every key.
func (s *Set) Fill(ctx context.Context, c Caller) error {
	s.prepare(c, s.batchSize(c))
	return s.forEachBatch(s.batchSize(c), func(call *Call) error { return s.put(ctx, c, call) })
}

// Verify gets every key, and compares every byte.
func (s *Set) Verify(ctx context.Context, c Caller) error {
	return s.forEachBatch(s.batchSize(c), func(call *Call) error {
		// Otherwise a get that wrote nothing could pass on the bytes of an earlier one.
		clear(c.Buffer[:len(call.Keys)*len(s.pattern)])
		return s.get(ctx, c, call, true)
	})
}
