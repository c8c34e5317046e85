package client

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// GetParts fills many buffers, each from its own offset, from one generation of
// key's value. Of the options, conditions and [kvstore.Clamp] apply.
func (c *Client) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	req := readRequest{key: key, options: request.NewReadOptions(opts...), into: intoParts, parts: parts, memory: request.DstMemory(opts)}
	// A request reads the one range that covers all parts. If the value is on the disk and the parts lie far apart, that
	// would load too much. So the node is told to refuse such a read, and the parts are then read one by one.
	req.options.MemoryOnly = len(parts) > 1 && isScattered(parts)
	_, info, err := c.readOne(ctx, &req)
	if errors.Is(err, request.ErrNotInMemory) {
		if info, done := c.readPartsSeparately(ctx, key, parts, opts); done {
			return info, nil
		}
		req.options.MemoryOnly = false
		_, info, err = c.readOne(ctx, &req)
	}
	return info, err
}

// coveringRange returns the shortest range that has every part. It does not check the parts: one with a bad offset fails
// later, in resolveParts.
func coveringRange(parts []kvstore.Part) (start, length int64) {
	var end int64
	start = math.MaxInt64
	for _, part := range parts {
		offset := min(max(part.Offset, 0), math.MaxInt64/2)
		start, end = min(start, offset), max(end, offset+int64(len(part.Buf)))
	}
	return start, max(end-start, 0)
}

// partCost is about as many bytes as a disk could read in the time of one more read.
const partCost = 64 << 10

// isScattered reports whether a disk would read the parts faster one by one.
func isScattered(parts []kvstore.Part) bool {
	var apart int64
	for _, part := range parts {
		apart += int64(len(part.Buf)) + partCost
	}
	_, together := coveringRange(parts)
	return together > 2*apart
}

// readPartsSeparately reads each part of a cold value by a get of its own. It gives up if the value changes meanwhile,
// or if a part is out of range.
func (c *Client) readPartsSeparately(ctx context.Context, key string, parts []kvstore.Part, opts []kvstore.ReadOption) (_ kvstore.Info, done bool) {
	opts = slices.Clip(opts) // so that each append makes a copy
	info, err := c.Stat(ctx, key, append(opts, kvstore.From(0))...)
	if err != nil {
		return info, false
	}
	batch := make([]kvstore.Read, len(parts))
	for i, part := range parts {
		options := append(opts, kvstore.Range(part.Offset, int64(len(part.Buf))), kvstore.IfMatch(info.Generation))
		batch[i] = kvstore.Read{Key: key, Dst: part.Buf, Options: options}
	}
	if err := c.GetBatch(ctx, batch); err != nil {
		return info, false
	}
	for i := range parts {
		parts[i].N = len(batch[i].Value)
	}
	return info, true
}
