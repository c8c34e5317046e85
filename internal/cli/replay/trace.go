// Package replay plays a trace of an LLM server's prompts against a cache of blocks, and measures the prefix hit rate. `rdram
// bench --trace` and the benchmarks use it. It has no locks.
package replay

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/remotedram/remotedram/kvcache"
)

// maxTraceBlocks bounds the blocks of all requests of a trace, and so its memory.
const maxTraceBlocks = 1 << 27

// Trace is requests in the order of their arrival. Each is the IDs of its prompt's blocks, and an ID stands for a block's tokens
// and all before them.
type Trace [][]int64

// Read reads a trace in the format of Mooncake's public ones: a JSON object for each request, with its blocks in hash_ids.
func Read(r io.Reader) (Trace, error) {
	decoder := json.NewDecoder(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	var trace Trace
	var blocks int
	for {
		var request struct {
			IDs []int64 `json:"hash_ids"`
		}
		err := decoder.Decode(&request)
		blocks += len(request.IDs)
		switch {
		case errors.Is(err, io.EOF) && blocks == 0:
			return nil, errors.New("the trace has no blocks")
		case errors.Is(err, io.EOF):
			return trace, nil
		case err != nil:
			return nil, fmt.Errorf(`request %d is not a JSON object such as {"hash_ids": [0, 1]}: %w`, len(trace)+1, err)
		case request.IDs == nil:
			return nil, fmt.Errorf("request %d has no hash_ids", len(trace)+1)
		case len(request.IDs) > kvcache.MaxBlocks || blocks > maxTraceBlocks:
			return nil, fmt.Errorf("request %d passes the limit of %d blocks in a request, or of %d in all", len(trace)+1, kvcache.MaxBlocks, maxTraceBlocks)
		}
		trace = append(trace, request.IDs)
	}
}

// Blocks returns how many blocks the requests have in all, and how many different ones.
func (t Trace) Blocks() (total, distinct int) {
	seen := map[int64]bool{}
	for _, prompt := range t {
		total += len(prompt)
		for _, id := range prompt {
			seen[id] = true
		}
	}
	return total, len(seen)
}

// Usable returns the share of some resident blocks that a request could use, because all blocks before them are resident too.
// It is 1 if there are none.
func (t Trace) Usable(resident map[int64]bool) float64 {
	if len(resident) == 0 {
		return 1
	}
	usable := map[int64]bool{}
	for _, prompt := range t {
		for _, id := range prompt {
			if !resident[id] {
				break
			}
			usable[id] = true
		}
	}
	return float64(len(usable)) / float64(len(resident))
}

// Server handles one request as an LLM server would: it loads the leading blocks that its cache has, and stores the prompt. It
// returns how many it has loaded.
type Server func(prompt []int64) (hits int, _ error)

// HitRate has a server handle all requests, one after another, and returns the share of the blocks that it has loaded.
func (t Trace) HitRate(serve Server) (float64, error) {
	var hits, total int
	for i, prompt := range t {
		count, err := serve(prompt)
		if err != nil {
			return 0, fmt.Errorf("request %d: %w", i+1, err)
		}
		hits += count
		total += len(prompt)
	}
	return float64(hits) / float64(total), nil
}
