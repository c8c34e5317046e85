// Package client reads and writes a remotedram store.
//
// A [Client] is safe for concurrent use and reconnects by itself. Its calls keep
// these rules:
//
//   - Operations on one key are linearizable, and a read returns the bytes of one
//     write or an error.
//   - When a call returns, cancelled or not, nothing touches the caller's buffers
//     any more, and the client keeps none of them.
//   - A write that may have reached the node is never sent again. It returns
//     [kvstore.ErrOutcomeUnknown]; after any other error it was not applied.
//
// Package kvstore has the options and errors.
package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Client is a connection to a store.
type Client struct {
	address string
	options options
	fabric  *ucx.Fabric
	// users counts the client itself and its sessions, and closes the fabric after the last.
	users refCount

	// alive ends at Close.
	alive     context.Context
	stop      context.CancelFunc
	closeOnce sync.Once

	current atomic.Pointer[session]
	// connecting is held by the one goroutine that replaces the session.
	connecting chan struct{}
}

// Option changes how [Dial] connects.
type Option func(*options)

type options struct {
	transport string
	devices   []string
}

// WithTransport chooses the path: "shm", "ucx" or "grpc". The default, "auto",
// takes the first of those that works.
func WithTransport(name string) Option {
	return func(o *options) { o.transport = strings.ToLower(strings.TrimSpace(name)) }
}

// WithDevices names the RDMA devices to use, as "mlx5_0" or "mlx5_0:1". UCX then
// never falls back to TCP. "none" turns RDMA off. The default is every active device.
func WithDevices(names ...string) Option {
	return func(o *options) { o.devices = slices.Clone(names) }
}

// Dial connects to the first node that answers in a comma-separated list of
// addresses. ctx bounds only the connecting.
func Dial(ctx context.Context, addresses string, opts ...Option) (*Client, error) {
	c := &Client{connecting: make(chan struct{}, 1)}
	for _, apply := range opts {
		apply(&c.options)
	}
	list, err := parse.Addresses(addresses)
	if err != nil {
		return nil, err
	}
	if err := c.options.check(); err != nil {
		return nil, err
	}
	devices, err := ucx.SelectDevices(c.options.devices)
	if err != nil {
		return nil, err
	}
	c.fabric = ucx.NewFabric(devices)
	c.users.init(c.fabric.Close)
	c.alive, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	var failures []error
	for _, c.address = range list {
		s, err := c.connect(ctx)
		if err == nil {
			c.current.Store(s)
			return c, nil
		}
		failures = append(failures, err)
	}
	_ = c.Close()
	return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, errors.Join(failures...))
}

func (o *options) check() error {
	switch o.transport {
	case "":
		o.transport = pathAuto
	case pathAuto, pathShm, pathUCX, pathGRPC:
	default:
		return fmt.Errorf("transport %q is not auto, shm, ucx or grpc", o.transport)
	}
	if !ucx.Built && (o.transport == pathUCX || ucx.NamesDevices(o.devices)) {
		return ucx.ErrNotBuilt
	}
	return nil
}

// Close ends the connection. Calls under way, and later ones, fail with
// [kvstore.ErrClosed]. Views and buffers stay valid until they are released.
func (c *Client) Close() error {
	c.closeOnce.Do(func() {
		c.stop()
		c.connecting <- struct{}{}
		if s := c.current.Load(); s != nil {
			<-s.stopped
		}
		c.users.retire()
	})
	return nil
}

const (
	// reconnectTime is how long a call waits for a node that is gone, unless its context ends first.
	reconnectTime = 10 * time.Second
	// maxSessionsPerCall bounds how often a call starts over because its session was lost.
	maxSessionsPerCall = 3
)

// session returns a live session, which the caller must release.
func (c *Client) session(ctx context.Context) (*session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if s := c.current.Load(); s.acquire() {
		return s, nil
	}
	deadline := time.Now().Add(reconnectTime)
	failure := errors.New("the node did not answer")
	for pause := 5 * time.Millisecond; ctx.Err() == nil && time.Now().Before(deadline); pause = min(2*pause, 200*time.Millisecond) {
		s, err := c.reconnect(ctx)
		switch {
		case c.alive.Err() != nil && s == nil:
			return nil, kvstore.ErrClosed
		case s != nil:
			return s, nil
		case ctx.Err() == nil:
			failure = err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	if ctx.Err() != nil {
		failure = fmt.Errorf("%w: %w", failure, ctx.Err())
	}
	return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, failure)
}

func (c *Client) reconnect(ctx context.Context) (*session, error) {
	select {
	case c.connecting <- struct{}{}:
		defer func() { <-c.connecting }()
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-c.alive.Done():
		return nil, kvstore.ErrClosed
	}
	if s := c.current.Load(); s.acquire() {
		return s, nil
	}
	s, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	if c.current.Store(s); !s.acquire() {
		return nil, context.Cause(s.alive)
	}
	return s, nil
}

// withSession runs try, and again on a new session if its own was lost. So try
// must skip whatever may have been applied already.
func (c *Client) withSession(ctx context.Context, try func(*session) error) error {
	for tries := 1; ; tries++ {
		s, err := c.session(ctx)
		if err != nil {
			return err
		}
		err = try(s)
		s.release()
		if err == nil || !isLost(err) || tries == maxSessionsPerCall {
			return err
		}
	}
}
