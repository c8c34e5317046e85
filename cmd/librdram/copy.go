//go:build cgo

package main

import (
	"context"
	"io"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/versions"
)

// copyBuffer is the most that a copy moves in one piece.
const copyBuffer = 4 << 20

// copyKey implements RDRAM_COPY. It streams a value, which therefore need not fit in this process.
func copyKey(ctx context.Context, c *client.Client, o *op) error {
	target := string(o.data)
	info, err := c.Stat(ctx, o.key, o.readOptions()...)
	if err != nil {
		return err
	} else if info.Versioned {
		return o.setWritten(info.Generation, versions.Copy(ctx, c, o.key, target))
	}
	value, info, err := c.NewReader(ctx, o.key, append(o.readOptions(), kvstore.DstMemory(kvstore.MemoryHost))...)
	if err != nil {
		return err
	}
	defer value.Close()
	options := append(o.writeOptions(), kvstore.Meta(info.Meta), kvstore.SrcMemory(kvstore.MemoryHost), request.ExpectSize(info.Size))
	if !info.Striped {
		options = append(options, kvstore.Whole()) // The copy can be viewed if the original can.
	}
	w, err := c.NewWriter(ctx, target, options...)
	if err != nil {
		return err
	}
	defer w.Abort()
	if _, err := io.CopyBuffer(w, value, make([]byte, min(info.Size+1, copyBuffer))); err != nil {
		return err
	}
	_, err = w.Commit()
	return o.setWritten(info.Generation, err)
}
