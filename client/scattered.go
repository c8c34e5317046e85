package client

import (
	"context"
	"math"

	"github.com/remotedram/remotedram/kvstore"
)

// cover returns the one range that has every part. A wrong part fails when the read is resolved.
func cover(parts []kvstore.Part) (start, length int64) {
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
	_, together := cover(parts)
	return together > 2*apart
}

// readApart reads the parts of a cold value one by one. It gives up if the value changes meanwhile, or a part is wrong.
func (c *Client) readApart(ctx context.Context, key string, parts []kvstore.Part, opts []kvstore.ReadOption) (info kvstore.Info, done bool) {
	info, err := c.Stat(ctx, key, append(opts[:len(opts):len(opts)], kvstore.From(0))...)
	if err != nil {
		return info, false
	}
	batch := make([]kvstore.Read, len(parts))
	for i, part := range parts {
		batch[i] = kvstore.Read{Key: key, Dst: part.Buf, Options: append(opts[:len(opts):len(opts)], kvstore.Range(part.Offset, int64(len(part.Buf))), kvstore.IfMatch(info.Generation))}
	}
	if c.GetBatch(ctx, batch) != nil {
		return info, false
	}
	for i := range parts {
		parts[i].N = len(batch[i].Value)
	}
	return info, true
}
