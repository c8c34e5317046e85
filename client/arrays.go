package client

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// A Zarr array reads a chunk that has expired as its fill value. Policies guard whole prefixes against
// that, and this file guards against a put with a TTL of its own. It keeps one rule: an array whose metadata
// does not expire has no part that does. The node keeps the other half, by refusing an array interface
// any metadata that expires.
//
// Only a client can check this, since an array's keys lie on many nodes.

const allowArraysAdvice = "an array reads a missing chunk as its fill value; to accept that, run `rdram policy set PREFIX --allow-arrays`"

func hasOwnTTL(options *request.WriteOptions) bool {
	return options.TTL > 0 && options.TTL != kvstore.Forever
}

// mayHarmArray is a cheap first test. It is false for nearly all puts, which then need no further check.
func mayHarmArray(key string, options *request.WriteOptions) bool {
	return hasOwnTTL(options) || zarrkey.IsMetadata(key)
}

// guardArrays gives an error to each put that would break the rule. It may read metadata and list keys to find out.
func (c *Client) guardArrays(ctx context.Context, writes []write) {
	var guard *arrayGuard
	for i := range writes {
		w := &writes[i]
		if w.done || w.op != opPut || !mayHarmArray(w.Key, &w.Options) {
			continue
		}
		// A client that is out of range does not know the policies. Its write goes to a node that makes this check.
		r := c.router.current.Load()
		if r.stable != nil {
			w.finish(r.gone)
			continue
		}
		if guard == nil {
			guard = &arrayGuard{client: c, incoming: map[string][]byte{}}
			guard.lookUpOwners(ctx, writes[i:])
		}
		if err := guard.check(ctx, w.Key, &w.Options); err != nil {
			w.finish(err)
		}
	}
}

// arrayGuard checks the puts of one call.
type arrayGuard struct {
	client *Client
	// metadata has the result of a get of each owner of the call's keys.
	metadata map[string]*kvstore.Read
	// incoming has the metadata that the call itself puts with no TTL.
	incoming map[string][]byte
}

// ownersOf returns a key's owners: the metadata keys of the arrays that it could be a part of. It returns none if the
// put needs no check, as when the key's policy already refuses arrays or TTLs, or accepts their loss.
func (g *arrayGuard) ownersOf(key string, options *request.WriteOptions) []string {
	// A node that stores fetched metadata would wait for its own fetch, and its map may not have the backing yet.
	if !mayHarmArray(key, options) || options.Condition == request.ConditionFetched {
		return nil
	}
	policy := g.client.router.current.Load().policyOf(key)
	if policy.AllowArrays || policy.RefusesArrays() || policy.Backing != "" {
		return nil
	}
	return zarrkey.Owners(key)
}

// lookUpOwners fills g.metadata and g.incoming for all the writes, with one batch of gets.
func (g *arrayGuard) lookUpOwners(ctx context.Context, writes []write) {
	var keys []string
	for i := range writes {
		w := &writes[i]
		keys = append(keys, g.ownersOf(w.Key, &w.Options)...)
		if zarrkey.IsMetadata(w.Key) && !hasOwnTTL(&w.Options) {
			g.incoming[w.Key] = w.Value
		}
	}
	slices.Sort(keys)
	keys = slices.Compact(keys)
	reads := make([]kvstore.Read, len(keys))
	g.metadata = make(map[string]*kvstore.Read, len(keys))
	for i, key := range keys {
		reads[i].Key = key
		g.metadata[key] = &reads[i]
	}
	_ = g.client.GetBatch(ctx, reads) // each has its own error
}

// check refuses a put that would give a TTL to a part of a permanent array, or make such an array of parts that have
// one.
func (g *arrayGuard) check(ctx context.Context, key string, options *request.WriteOptions) error {
	owners := g.ownersOf(key, options)
	if len(owners) == 0 {
		return nil
	} else if !hasOwnTTL(options) {
		return g.checkNewMetadata(ctx, key)
	}
	for _, owner := range owners {
		isArray, err := g.isPermanentArray(owner)
		if err != nil {
			return err
		}
		// Metadata that the same call puts will replace what is stored.
		if metadata, ok := g.incoming[owner]; ok {
			isArray = zarrkey.Parse(owner, metadata).IsArray
		}
		if isArray {
			return fmt.Errorf("%w: the key is a part of the array of %.200q, so it takes no TTL: %s", kvstore.ErrDenied, owner, allowArraysAdvice)
		}
	}
	return nil
}

// isPermanentArray reports whether a metadata key has a value that describes an array and never expires.
func (g *arrayGuard) isPermanentArray(key string) (bool, error) {
	read := g.metadata[key]
	switch {
	case read == nil: // the policy has changed since the lookup
		return false, nil
	case read.Err != nil:
		return false, ignoreInvisible(read.Err)
	}
	return read.Info.Expires.IsZero() && zarrkey.Parse(key, read.Value).IsArray, nil
}

// ignoreInvisible drops the errors which say that the key does not exist for this client, so that it has nothing to
// protect.
func ignoreInvisible(err error) error {
	for _, kind := range []error{kvstore.ErrNotFound, kvstore.ErrDenied, kvstore.ErrDataLost, kvstore.ErrTooLarge} {
		if errors.Is(err, kind) {
			return nil
		}
	}
	return err
}

// checkNewMetadata refuses to make an array of chunks that were put with a TTL before it.
func (g *arrayGuard) checkNewMetadata(ctx context.Context, key string) error {
	// The bytes of a stream, or of parts, are not known here, so they are assumed to describe an array.
	if value := g.incoming[key]; len(value) > 0 && !zarrkey.Parse(key, value).IsArray {
		return nil
	}
	// An array that is permanent already has kept TTLs off its chunks.
	if exists, err := g.isPermanentArray(key); err != nil || exists {
		return err
	}
	// The name of a chunk starts with a digit, or is "c" and perhaps a separator and more.
	folder, _ := path.Split(key)
	for _, q := range []kvstore.Query{{Start: folder + "0", End: folder + ":"}, {Start: folder + "c", End: folder + "c0"}} {
		if err := g.refuseExpiringChunks(ctx, key, q); err != nil {
			return err
		}
	}
	return nil
}

// refuseExpiringChunks looks among the keys that q selects for one that has a TTL, and would belong to metadataKey.
func (g *arrayGuard) refuseExpiringChunks(ctx context.Context, metadataKey string, q kvstore.Query) error {
	for entry, err := range request.Entries(ctx, g.client, q) {
		if err != nil {
			return ignoreInvisible(err)
		}
		if !entry.Info.Expires.IsZero() && slices.Contains(zarrkey.Owners(entry.Key), metadataKey) {
			return fmt.Errorf("%w: %.200q has a TTL, and would become a chunk of this array: %s", kvstore.ErrDenied, entry.Key, allowArraysAdvice)
		}
	}
	return nil
}
