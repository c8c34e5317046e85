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
	mu      sync.Mutex
	// attempt is the latest try at replacing the session, if there was one.
	attempt *attempt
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
	c := new(Client)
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
		c.mu.Lock()
		last := c.attempt
		c.mu.Unlock()
		if last != nil {
			<-last.done
		}
		if s := c.current.Load(); s != nil {
			<-s.stopped
		}
		c.users.retire()
	})
	return nil
}
