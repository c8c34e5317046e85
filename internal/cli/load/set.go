// Package load measures a store, ours or another: it runs one kind of operation
// for a while, checks the bytes, and reports rate and latency.
package load

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
)

// Call is a batch, or if it has one key a single call.
type Call struct {
	// Numbers are those of the keys in their set.
	Numbers []int
	Keys    []string
	Values  [][]byte
}

// Store is what is measured, for one goroutine.
type Store interface {
	Put(context.Context, *Call) error
	// Get fills each of Values, or puts another slice in its place.
	Get(context.Context, *Call) error
}

// Caller is a store with room for the values of a call.
type Caller struct {
	Store
	Buffer []byte
}

// Set is numbered keys. Each value is the same random bytes, with the key's number at both ends.
type Set struct {
	prefix  string
	count   int
	pattern []byte
}

// NewSet returns so many keys, with values of one size.
func NewSet(prefix string, count, size int) *Set {
	s := &Set{prefix, count, make([]byte, size)}
	_, _ = rand.Read(s.pattern) // never fails
	return s
}

const numberSize = 8

func (s *Set) keySize() int { return len(s.prefix) + numberSize }

func (s *Set) appendKey(to []byte, number int) []byte {
	to = append(to, s.prefix...)
	for shift := 4 * (numberSize - 1); shift >= 0; shift -= 4 {
		to = append(to, "0123456789abcdef"[number>>shift&15])
	}
	return to
}

// stamp turns any value of the set into this key's. One too short for two numbers has none.
func stamp(value []byte, number int) {
	if len(value) >= 2*numberSize {
		binary.LittleEndian.PutUint64(value, uint64(number))
		binary.LittleEndian.PutUint64(value[len(value)-numberSize:], uint64(number))
	}
}

// isRight compares a value's length and its numbers, and if whole is set every byte.
func (s *Set) isRight(value []byte, number int, whole bool) bool {
	end := len(s.pattern) - numberSize
	if len(value) != len(s.pattern) || end < numberSize {
		return bytes.Equal(value, s.pattern)
	}
	return binary.LittleEndian.Uint64(value) == uint64(number) && binary.LittleEndian.Uint64(value[end:]) == uint64(number) &&
		(!whole || bytes.Equal(value[numberSize:end], s.pattern[numberSize:end]))
}

func (s *Set) spread(call *Call, buffer []byte) {
	size := len(s.pattern)
	call.Values = call.Values[:0]
	for i := range call.Keys {
		call.Values = append(call.Values, buffer[i*size:][:size:size])
	}
}

// prepare fills a caller's buffer for puts of so many values.
func (s *Set) prepare(c Caller, values int) {
	for i := range values {
		copy(c.Buffer[i*len(s.pattern):], s.pattern)
	}
}

func (s *Set) put(ctx context.Context, c Caller, call *Call) error {
	s.spread(call, c.Buffer)
	for i, value := range call.Values {
		stamp(value, call.Numbers[i])
	}
	return c.Put(ctx, call)
}

func (s *Set) get(ctx context.Context, c Caller, call *Call, whole bool) error {
	s.spread(call, c.Buffer)
	if err := c.Get(ctx, call); err != nil {
		return err
	}
	for i, value := range call.Values {
		if !s.isRight(value, call.Numbers[i], whole) {
			return fmt.Errorf("key %s came back with wrong bytes", call.Keys[i])
		}
	}
	return nil
}

// fit returns how many values Fill and Verify move at once.
func (s *Set) fit(c Caller) int { return min(max(len(c.Buffer), 1)/max(len(s.pattern), 1), 1000) }

func (s *Set) each(batch int, run func(*Call) error) error {
	for first := 0; first < s.count; first += batch {
		var call Call
		for number := first; number < min(first+batch, s.count); number++ {
			call.Numbers, call.Keys = append(call.Numbers, number), append(call.Keys, string(s.appendKey(nil, number)))
		}
		if err := run(&call); err != nil {
			return err
		}
	}
	return nil
}

// Fill puts every key.
func (s *Set) Fill(ctx context.Context, c Caller) error {
	s.prepare(c, s.fit(c))
	return s.each(s.fit(c), func(call *Call) error { return s.put(ctx, c, call) })
}

// Verify gets every key, and compares every byte.
func (s *Set) Verify(ctx context.Context, c Caller) error {
	return s.each(s.fit(c), func(call *Call) error {
		clear(c.Buffer[:len(call.Keys)*len(s.pattern)])
		return s.get(ctx, c, call, true)
	})
}
