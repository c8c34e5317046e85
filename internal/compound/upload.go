package compound

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Upload writes the pieces and pages of one writer. It is safe for concurrent use.
type Upload struct {
	store     Store
	owner     string
	id        hidden.ID
	pieceSize int64
	placer    *placer
	// options are those of each piece and page.
	options request.WriteOptions
	// holds is the lease that keeps the pieces from being evicted before their commit, or nil if none must.
	holds *Lease
	// used is set once anything may have been written.
	used atomic.Bool
}

// newUpload returns an upload under the lease with an ID. Its keys never expire, since they go when their owner does.
func newUpload(ctx context.Context, s Store, owner string, id hidden.ID, pinned bool) (*Upload, error) {
	pieceSize, err := s.PieceSize(ctx, owner)
	options := request.WriteOptions{TTL: kvstore.Forever, Pinned: pinned}
	return &Upload{store: s, owner: owner, id: id, pieceSize: pieceSize, placer: newPlacer(), options: options}, err
}

// Value is one value of [Upload.WriteValues], and its result.
type Value struct {
	Parts  [][]byte
	Memory kvstore.MemoryType

	Layout Layout
	Err    error
}

// WriteValues stores values as pieces, on all nodes at once. It sets each one's result, and returns the first error.
func (u *Upload) WriteValues(ctx context.Context, values []Value) (first error) {
	m, err := u.store.Map(ctx)
	if err != nil {
		for i := range values {
			values[i].Err = err
		}
		return err
	}
	var writes []Write
	for i := range values {
		v := &values[i]
		pieces, size := cut(v.Parts, u.pieceSize)
		v.Err = checkRoom(m, u.owner, size)
		if len(pieces) > maxPieces {
			v.Err = cmp.Or(v.Err, errTooManyPieces)
		}
		if v.Err != nil {
			continue
		}
		v.Layout = Layout{Size: size, PieceSize: u.pieceSize, ID: u.id, Numbers: make([]uint64, len(pieces))}
		for _, parts := range pieces {
			writes = append(writes, Write{Parts: parts, Memory: v.Memory})
		}
	}
	_ = u.write(ctx, hidden.Piece, writes) // Each write has its own error.
	for i := range values {
		v := &values[i]
		for piece := range v.Layout.Numbers {
			v.Layout.Numbers[piece], v.Err = hidden.NameOf(writes[0].Key).Number, cmp.Or(v.Err, writes[0].Err)
			writes = writes[1:]
		}
		first = cmp.Or(first, v.Err)
	}
	return first
}

// write names and stores new keys of one kind. It sets each write's Key and Err, and stops at the first error.
func (u *Upload) write(ctx context.Context, kind hidden.Kind, writes []Write) error {
	m, err := u.store.Map(ctx)
	waveSize := max(len(writes), 1)
	if err == nil && u.holds != nil {
		waveSize = len(m.Members) // A node gets about one piece that is not held yet, so it evicts none of the value's own.
	}
	for wave := range slices.Chunk(writes, waveSize) {
		if err == nil {
			err = withoutDoubt(ctx, u.writeWave(ctx, kind, wave))
		}
		for i := range wave {
			wave[i].Err = err
		}
	}
	return err
}

// collectionDelay is about how long the nodes take to notice garbage.
const collectionDelay = 2 * busyRest

// writeWave stores keys that are sent together. If there is no room, that may be for garbage. So it sweeps its own owner,
// and at last gives the nodes the time to sweep the others.
func (u *Upload) writeWave(ctx context.Context, kind hidden.Kind, wave []Write) error {
	u.used.Store(true)
	pending := make([]*Write, len(wave))
	for i := range wave {
		pending[i] = &wave[i]
	}
	pending, err := u.writeAndHold(ctx, kind, pending)
	for _, pause := range []time.Duration{0, collectionDelay} {
		if len(pending) > 0 {
			_ = retry.Sleep(ctx, pause) // The write reports the end of ctx.
			_ = Sweep(ctx, u.store, u.owner)
			pending, err = u.writeAndHold(ctx, kind, pending)
		}
	}
	return err
}

// writeAndHold is writeAnywhere, and then holds the keys that were stored, if the upload must. A key that has been evicted in
// between counts as one that has found no room.
func (u *Upload) writeAndHold(ctx context.Context, kind hidden.Kind, pending []*Write) (homeless []*Write, refusal error) {
	homeless, refusal = u.writeAnywhere(ctx, kind, pending)
	if u.holds == nil || refusal != nil && len(homeless) == 0 {
		return homeless, refusal
	}
	var stored []*Write
	var keys []string
	for _, w := range pending {
		if !slices.Contains(homeless, w) {
			stored, keys = append(stored, w), append(keys, w.Key)
		}
	}
	holds, _ := u.holds.hold(ctx, keys) // Each hold has its own error.
	for i, hold := range holds {
		if errors.Is(hold.Err, ErrPieceGone) {
			homeless, refusal = append(homeless, stored[i]), asEviction(hold.Err)
		} else if hold.Err != nil {
			return nil, hold.Err
		}
	}
	return homeless, refusal
}

// asEviction restates the loss of a piece that has not been committed.
func asEviction(err error) error {
	if errors.Is(err, ErrPieceGone) {
		return fmt.Errorf("%w: the cache has evicted a part of the value while it was being written", kvstore.ErrFull)
	}
	return err
}

var errStagedLost = fmt.Errorf("%w: a node has lost a part of what was to be committed, so nothing was; write it again", kvstore.ErrDataLost)

// checkStored comes just before a commit, and fails if any of the keys is gone. A node may have crashed since they were
// written, and the commit would free what it replaces.
func (u *Upload) checkStored(ctx context.Context, lease *Lease, keys []string) error {
	for keys := range slices.Chunk(keys, statsAtOnce) {
		stats := make([]Read, len(keys))
		for i, key := range keys {
			stats[i] = Read{Key: key, InfoOnly: true}
		}
		switch err := ReadPieces(ctx, u.store, stats); {
		case errors.Is(err, ErrPieceGone) && lease.hasEnded(ctx):
			return request.ErrLeaseEnded
		case errors.Is(err, ErrPieceGone) && !u.options.Pinned && isCached(ctx, u.store, u.owner):
			return asEviction(err)
		case errors.Is(err, kvstore.ErrDataLost):
			return errStagedLost
		case err != nil:
			return err
		}
	}
	return nil
}

// statsAtOnce bounds the memory of checkStored.
const statsAtOnce = 4096

// maxMoves bounds how often in a row a key is sent to other nodes while none finds room.
const maxMoves = 16

// movesFor returns how many tries it takes to find the nodes that have room.
func movesFor(m *clustermap.Map) int { return min(2*len(m.Members)-1, maxMoves) }

// writeAnywhere stores keys, and sends those that find no room to other nodes, under other names. If some find none
// anywhere, it returns them with the refusal.
func (u *Upload) writeAnywhere(ctx context.Context, kind hidden.Kind, pending []*Write) (homeless []*Write, refusal error) {
	for failures := 0; ; {
		m, err := u.store.Map(ctx)
		if err != nil {
			return nil, err
		}
		// After a refusal the keys go a few at a time, so that each placement knows of the refusals before it.
		count := len(pending)
		if refusal != nil {
			count = min(count, len(m.Members)/m.Replicas+1)
		}
		batch := make([]Write, count)
		for i, w := range pending[:count] {
			w.Key, w.Options = u.place(m, kind, SizeOf(w.Parts)), u.options
			batch[i] = *w
		}
		_ = u.store.Write(ctx, batch) // Each write has its own error.
		homeless = nil
		for i := range batch {
			switch w := &batch[i]; {
			case w.Err == nil:
				failures = 0
			case errors.Is(w.Err, kvstore.ErrFull) && !errors.Is(w.Err, request.ErrBusy):
				u.placer.refused(m, w.Key, SizeOf(w.Parts))
				homeless, refusal = append(homeless, pending[i]), w.Err
			default:
				return nil, w.Err
			}
		}
		if len(homeless) == count {
			failures++
		}
		pending = append(homeless, pending[count:]...)
		if len(pending) == 0 {
			return nil, nil
		} else if failures >= movesFor(m) {
			return pending, refusal
		}
	}
}

// place returns a new key of the upload.
func (u *Upload) place(m *clustermap.Map, kind hidden.Kind, size int64) string {
	return u.placer.place(m, u.owner, hidden.Name{Kind: kind, ID: u.id}, size).Key(u.owner)
}

// checkRoom refuses a value that would not fit even if the cluster, or its quota, had nothing else.
func checkRoom(m *clustermap.Map, owner string, size int64) error {
	for _, p := range m.Policies {
		if p.Quota > 0 && size > p.Quota && strings.HasPrefix(owner, p.Prefix) {
			return fmt.Errorf("%w: a value of %s is larger than the quota of %s for prefix %.200q",
				kvstore.ErrFull, humanize.IBytes(uint64(size)), humanize.IBytes(uint64(p.Quota)), p.Prefix)
		}
	}
	var capacity uint64
	for _, member := range m.Members {
		capacity += member.Capacity
	}
	replicas := max(min(m.Replicas, m.Eligible()), 1)
	if uint64(size) > capacity/uint64(replicas) {
		return fmt.Errorf("%w: a value of %d bytes; the limit is the cluster's %s, divided among %d replicas",
			kvstore.ErrTooLarge, size, humanize.IBytes(capacity), replicas)
	}
	return nil
}
