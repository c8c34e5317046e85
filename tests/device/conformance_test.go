//go:build ucx

package device

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/cuda"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
)

func TestConformance(t *testing.T) {
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) { kvstoretest.Run(t, &onDevices{Client: c}) })
}

// Registered buffers go directly at any size.
func TestConformanceOfRegisteredMemory(t *testing.T) {
	onEveryPath(t, func(t *testing.T, _ testutil.Path, c *client.Client) {
		kvstoretest.Run(t, &onDevices{Client: c, registers: true})
	}, testutil.Emulated)
}

// onDevices wraps a client so that each call uses device memory. It replaces each of the caller's buffers with a twin,
// which is a copy on a device, and takes the devices in turn.
type onDevices struct {
	*client.Client
	registers bool
	turn      atomic.Int64
}

// call tracks the twins of one call. Its end method copies results back to the host, and frees the twins.
type call struct {
	*onDevices
	endings []func()
}

func (c *call) twin(host []byte, copyBack bool) []byte {
	if len(host) == 0 {
		return host
	}
	b := cuda.New(int(c.turn.Add(1))%gpus, host)
	if c.registers {
		registered, err := c.Register(b.Bytes)
		if err != nil {
			panic(err)
		}
		c.endings = append(c.endings, registered.Free)
	}
	if copyBack {
		c.endings = append(c.endings, func() { b.CopyTo(host) })
	}
	c.endings = append(c.endings, b.Free)
	return b.Bytes
}

func (c *call) end() {
	for _, ending := range c.endings {
		ending()
	}
}

func (d *onDevices) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	for value := make([]byte, 64); ; {
		n, info, err := d.GetInto(ctx, key, value, opts...)
		if !errors.Is(err, io.ErrShortBuffer) {
			return value[:n], info, err
		}
		value = make([]byte, info.Size)
	}
}

func (d *onDevices) GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (int, kvstore.Info, error) {
	c := call{onDevices: d}
	defer c.end()
	return d.Client.GetInto(ctx, key, c.twin(dst, true), opts...)
}

// Every third part stays on the host.
func (d *onDevices) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	c, twins := call{onDevices: d}, slices.Clone(parts)
	defer c.end()
	for i := range twins {
		if i%3 != 2 {
			twins[i].Buf = c.twin(parts[i].Buf, true)
		}
	}
	info, err := d.Client.GetParts(ctx, key, twins, opts...)
	for i := range parts {
		parts[i].N = twins[i].N
	}
	return info, err
}

func (d *onDevices) GetBatch(ctx context.Context, batch []kvstore.Read) error {
	c, twins := call{onDevices: d}, slices.Clone(batch)
	defer c.end()
	for i := range twins {
		twins[i].Dst = c.twin(batch[i].Dst, true)
	}
	err := d.Client.GetBatch(ctx, twins)
	for i, twin := range twins {
		twin.Dst = batch[i].Dst
		if twin.Dst != nil && twin.Value != nil {
			twin.Value = twin.Dst[:len(twin.Value)]
		}
		batch[i] = twin
	}
	return err
}

func (d *onDevices) Put(ctx context.Context, key string, value []byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	c := call{onDevices: d}
	defer c.end()
	return d.Client.Put(ctx, key, c.twin(value, false), opts...)
}

func (d *onDevices) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	c, twins := call{onDevices: d}, slices.Clone(parts)
	defer c.end()
	for i := range twins {
		if i%3 != 2 {
			twins[i] = c.twin(parts[i], false)
		}
	}
	return d.Client.PutParts(ctx, key, twins, opts...)
}

func (d *onDevices) PutBatch(ctx context.Context, batch []kvstore.Write) error {
	c, twins := call{onDevices: d}, slices.Clone(batch)
	defer c.end()
	for i := range twins {
		twins[i].Value = c.twin(batch[i].Value, false)
	}
	err := d.Client.PutBatch(ctx, twins)
	for i, twin := range twins {
		batch[i].Generation, batch[i].Err = twin.Generation, twin.Err
	}
	return err
}
