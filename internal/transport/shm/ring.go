// Package shm is the one-sided path between processes on one host. The client maps the node's memory and copies to and
// from it directly. Frames travel through a ring in shared memory. Each session has its own ring, so a dead client
// blocks no other.
//
// A session is set up over an abstract Unix socket:
//
//  1. The client connects, checks which user is listening, and sends the session's secret.
//  2. The node checks the client's user. It replies with one byte, the ring's version, and four descriptors: the sealed
//     memfd of its memory, the memfd of a new ring, and the eventfds that signal requests and replies.
//  3. The client maps both memfds. The socket then stays silent while the session lasts.
//
// The socket is also the fence. The node cannot take a mapping back, so the client keeps the socket open for as long as
// it has the memory mapped. When the socket closes, because the client closed it or exited, the node knows that the
// client can no longer write. See fence.go.
//
// The peer can change the ring at any time, so each side reads a length or a slot number once and then checks it.
//
// The package has two leaf locks, Conn.sendMu and Conn.releaseMu, which are never held together.
package shm

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/remotedram/remotedram/internal/transport"
)

// ring is the memory that a session's two ends share. By byte offset, it holds:
//
//	   0 a word that is 1 while the node sleeps
//	  64 a word that counts the client's sleeping callers
//	 128 the request queue: one word per entry, with a lap (8 bits), a slot (4) and a length (20)
//	 192 a word that is 1 from the start of a client's write to its next request
//	4096 for each slot, a request cell and then a reply cell
//
// To send, the client writes the frame into the slot's request cell and then stores the next entry of the queue. The
// queue has one entry per slot, so it cannot overflow. The lap counts the passes over the queue, which lets the node
// tell a new entry from the previous pass's without a shared head or tail.
//
// A reply cell starts with a word that is 0 until the reply is there, and then holds the reply's length plus 1. So each
// caller polls its own cell, and a short reply arrives in the same cache line as the word.
//
// A waiter spins first, and then sleeps on a doorbell. It announces the sleep in its word and then checks for work once
// more. The other side publishes its work and then reads that word. So either the waiter sees the work or the other
// side rings, and neither makes a system call while both are awake.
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
func (r ring) requestDue() *atomic.Uint32    { return r.word(192) }

// entry returns the queue entry for a session's nth request, counting from 0.
func (r ring) entry(n uint64) *atomic.Uint32 { return r.word(128 + 4*int(n%transport.Slots)) }

// lapOf returns the lap of the nth request. Laps start at 1, so that a zeroed queue is empty.
func lapOf(n uint64) uint8 { return uint8(n/transport.Slots + 1) }

func packEntry(n uint64, slot, length int) uint32 {
	return uint32(lapOf(n))<<lapShift | uint32(slot)<<lengthBits | uint32(length)
}

// unpackEntry always returns a valid slot. The caller must check the lap and the length.
func unpackEntry(word uint32) (lap uint8, slot, length int) {
	return uint8(word >> lapShift), int(word>>lengthBits) % transport.Slots, int(word % (1 << lengthBits))
}

func requestCell(slot int) int { return cellsStart + 2*slot*cellSize }
func replyCell(slot int) int   { return requestCell(slot) + cellSize }

// request and reply return a slot's cells as empty slices of capacity frameSize.
func (r ring) request(slot int) []byte { return r[requestCell(slot):][:0:frameSize] }
func (r ring) reply(slot int) []byte   { return r[replyCell(slot)+replyStart:][:0:frameSize] }

// replyWord returns the word at the start of a slot's reply cell.
func (r ring) replyWord(slot int) *atomic.Uint32 { return r.word(replyCell(slot)) }

var errGarbage = errors.New("garbage in the shared-memory ring")
