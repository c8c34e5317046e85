//go:build ucx

package ucx

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	protobuf "google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// The node's side of a write. The client sends a [proto.Pull], which names pieces of its own memory, and the node reads them
// into reservations. It answers when those reads have ended, and so when the bytes have landed.
//
// The client commits a value only after all its pulls have been answered, while its call still owns the buffer. That commit is
// the confirmation that the node has read the right bytes. A client that gives up on a pull ends its session, so what the node
// may still read afterwards is never stored.

// The answer to a pull is one of these bytes. After railFailed the client sends the pieces again, for another rail.
const pulled, railFailed byte = 1, 0

// maxPullPieces keeps a pull within one message, even if each piece has an rkey of its own.
const maxPullPieces = 128

var errPull = errors.New("a pull is malformed, or the session cannot have any")

// pull is one pull under way.
type pull struct {
	rail  *rail
	ops   []binding.Op
	keys  []binding.RemoteKey
	bytes uint64
	// ends has the function that ends the fill of each piece.
	ends []func(filled bool)
}

// startPull starts the reads of a pull, and has a goroutine answer it. An error ends the session.
func (l *nodeLink) startPull(ctx context.Context, slot int, body []byte, handler transport.Handler) error {
	var request proto.Pull
	filler, canFill := handler.(transport.Filler)
	err := protobuf.Unmarshal(body, &request)
	if err != nil || !canFill || l.spaces == nil || int(request.GetRail()) >= len(l.link.rails) || len(request.GetPieces()) > maxPullPieces {
		return errPull
	}
	index := int(request.GetRail())
	if !l.link.usableRails().has(index) {
		l.link.failRails(only(index), errSilentRail)
		l.link.sendReply(slot, []byte{railFailed})
		return nil
	}
	p := &pull{rail: &l.link.rails[index]}
	for _, piece := range request.GetPieces() {
		err = p.add(piece, filler, &l.spaces[p.rail.nicIndex])
		if err != nil {
			break
		}
	}
	switch {
	case err == nil:
		wait := p.read()
		l.pulls.Go(func() { l.answer(slot, p, wait(context.WithoutCancel(ctx))) })
	case !l.link.usableRails().has(index):
		l.answer(slot, p, err) // The rail has failed just now.
	default:
		p.end(false)
		return err
	}
	return nil
}

// add adds the reads of one piece.
func (p *pull) add(piece *proto.PullPiece, filler transport.Filler, space *registeredSpace) error {
	source := piece.GetSource()
	if len(source.GetRkey()) > 0 || len(p.keys) == 0 {
		key, err := p.rail.endpoint.Unpack(source.GetRkey())
		if err != nil {
			return fmt.Errorf("pull: %w", err)
		}
		p.keys = append(p.keys, key)
	}
	rest, end, err := filler.BeginFill(piece.GetHandle(), piece.GetDestination(), source.GetLength())
	if err != nil {
		return err
	}
	p.ends, p.bytes = append(p.ends, end), p.bytes+source.GetLength()
	for address := source.GetAddress(); len(rest) > 0; {
		registration, part := space.registrationOf(rest)
		p.ops = append(p.ops, binding.NewOp(part, registration, address, p.keys[len(p.keys)-1]))
		rest, address = rest[len(part):], address+uint64(len(part))
	}
	return nil
}

// read starts the reads. wait returns their result once they have ended, and must be given a context that does not end.
func (p *pull) read() (wait func(context.Context) error) {
	var result error
	var ended atomic.Bool
	signal := make(chan struct{}, 1)
	p.rail.endpoint.Read(p.ops, func(err error) {
		result = err
		ended.Store(true)
		parallel.Wake(signal)
	})
	return func(ctx context.Context) error {
		_ = binding.Await(ctx, &transport.NodeSpinner, []*binding.Worker{p.rail.worker}, signal, ended.Load)
		return result
	}
}

// end frees what a pull holds. Its reads must have ended.
func (p *pull) end(filled bool) {
	p.rail.endpoint.DestroyKeys(p.keys)
	for _, end := range p.ends {
		end(filled)
	}
}

// answer ends a pull before it replies, because the client may commit as soon as it has the reply.
func (l *nodeLink) answer(slot int, p *pull, err error) {
	p.end(err == nil)
	if err != nil {
		l.link.sendReply(slot, []byte{railFailed})
		return
	}
	p.rail.nic.moved.Add(p.bytes)
	l.link.sendReply(slot, []byte{pulled})
}
