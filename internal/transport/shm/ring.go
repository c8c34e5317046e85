// Package shm is the path between processes on one host. A node passes its
// sealed memfd over a Unix socket, and the client copies to and from it
// directly. Each session has rings of its own, so a dead client blocks no other.
//
// The socket stays open for as long as the client has the memory mapped. Its
// closing, by the client or by its exit, is the node's proof of the fence.
package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// ring is the memory that a session's two ends share.
//
//	   0 1 while the node sleeps
//	  64 how many of the client's callers sleep
//	 128 the request ring: a word per entry, of lap (8 bits), slot (4) and length (20)
//	4096 for each slot a request cell, then a reply cell
//
// A reply cell starts with a word that is 0 until the reply is there, and then
// its length plus 1. So each caller watches its own cell, and a short reply
// arrives in the same cache line.
type ring []byte

const (
	frameSize   = cellSize - replyStart
	cellSize    = 64 << 10
	replyStart  = 8
	cellsStart  = 4096
	ringSize    = cellsStart + 2*transport.Slots*cellSize
	lengthBits  = 20
	lapShift    = lengthBits + 4
	ringVersion = 1
)

func (r ring) word(at int) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r[at])) }

func (r ring) nodeAsleep() *atomic.Uint32    { return r.word(0) }
func (r ring) callersAsleep() *atomic.Uint32 { return r.word(64) }

// entry returns the word of the nth request.
func (r ring) entry(n uint64) *atomic.Uint32 { return r.word(128 + 4*int(n%transport.Slots)) }

func lapOf(n uint64) uint8 { return uint8(n/transport.Slots + 1) }

func packEntry(n uint64, slot, length int) uint32 {
	return uint32(lapOf(n))<<lapShift | uint32(slot)<<lengthBits | uint32(length)
}

func unpackEntry(word uint32) (lap uint8, slot, length int) {
	return uint8(word >> lapShift), int(word>>lengthBits) % transport.Slots, int(word % (1 << lengthBits))
}

func requestCell(slot int) int { return cellsStart + 2*slot*cellSize }
func replyCell(slot int) int   { return requestCell(slot) + cellSize }

func (r ring) request(slot int) []byte { return r[requestCell(slot):][:0:frameSize] }
func (r ring) reply(slot int) []byte   { return r[replyCell(slot)+replyStart:][:0:frameSize] }

func (r ring) replied(slot int) *atomic.Uint32 { return r.word(replyCell(slot)) }

var errGarbage = errors.New("garbage in the shared-memory ring")

// bell is an eventfd, waited on through Go's poller.
type bell struct {
	*os.File
	// fd spares calling File.Fd, which would make the descriptor blocking.
	fd int
}

func newBell() (bell, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return bell{}, fmt.Errorf("create an eventfd: %w", err)
	}
	return bellOf(fd), nil
}

func bellOf(fd int) bell { return bell{os.NewFile(uintptr(fd), "bell"), fd} }

var one = binary.NativeEndian.AppendUint64(nil, 1)

// ring never waits: a bell that is full is ringing already.
func (b bell) ring() {
	if raw, err := b.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), one) })
	}
}

func (b bell) wait() error {
	var count [8]byte
	_, err := b.Read(count[:])
	return err
}
