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

func hasOwnTTL(terms *request.WriteOptions) bool {
	return terms.TTL > 0 && terms.TTL != kvstore.Forever
}

// mayHarmArray is the cheap test, which nearly all puts fail.
func mayHarmArray(key string, terms *request.WriteOptions) bool {
	return hasOwnTTL(terms) || zarrkey.IsMetadata(key)
}

// guardArrays fails the puts that would break the rule.
func (c *Client) guardArrays(ctx context.Context, writes []write) {
	var guard *arrayGuard
	for i := range writes {
		w := &writes[i]
		if w.done || w.op != opPut || !mayHarmArray(w.Key, &w.Options) {
			continue
		}
		if guard == nil {
			guard = &arrayGuard{client: c, arriving: map[string][]byte{}}
			guard.lookUpOwners(ctx, writes[i:])
		}
		if err := guard.check(ctx, w.Key, &w.Options); err != nil {
			w.fail(err)
		}
	}
}

// arrayGuard checks the puts of one call.
type arrayGuard struct {
	client *Client
	// metadata has the result of a get of each metadata key that a put may belong to.
	metadata map[string]*kvstore.Read
	// arriving has the metadata that the call itself puts with no TTL.
	arriving map[string][]byte
}

// ownersOf returns none for a key whose policy already refuses arrays, or accepts their loss.
func (g *arrayGuard) ownersOf(key string, terms *request.WriteOptions) []string {
	if !mayHarmArray(key, terms) {
		return nil
	}
	policy := g.client.routes.Load().policyOf(key)
	if policy.AllowArrays || policy.RefusesArrays() {
		return nil
	}
	return zarrkey.Owners(key)
}

func (g *arrayGuard) lookUpOwners(ctx context.Context, writes []write) {
	var keys []string
	for i := range writes {
		w := &writes[i]
		keys = append(keys, g.ownersOf(w.Key, &w.Options)...)
		if zarrkey.IsMetadata(w.Key) && !hasOwnTTL(&w.Options) {
			g.arriving[w.Key] = w.Value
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

func (g *arrayGuard) check(ctx context.Context, key string, terms *request.WriteOptions) error {
	owners := g.ownersOf(key, terms)
	if len(owners) == 0 {
		return nil
	} else if !hasOwnTTL(terms) {
		return g.checkNewMetadata(ctx, key)
	}
	for _, owner := range owners {
		lasts, err := g.lasts(owner)
		if err != nil {
			return err
		}
		metadata, arrives := g.arriving[owner]
		if lasts && !arrives {
			metadata = g.metadata[owner].Value
		}
		if (lasts || arrives) && zarrkey.Parse(owner, metadata).IsArray {
			return fmt.Errorf("%w: the key is a part of the array of %.200q, so it takes no TTL: %s", kvstore.ErrDenied, owner, allowArraysAdvice)
		}
	}
	return nil
}

// lasts reports whether a metadata key has a value that never expires.
func (g *arrayGuard) lasts(key string) (bool, error) {
	read := g.metadata[key]
	switch {
	case read == nil: // the policy has changed since the lookup
		return false, nil
	case read.Err != nil:
		return false, unlessHidden(read.Err)
	}
	return read.Info.Expires.IsZero(), nil
}

// unlessHidden drops the errors which say that this client has no such key to protect.
func unlessHidden(err error) error {
	for _, kind := range []error{kvstore.ErrNotFound, kvstore.ErrDenied, kvstore.ErrDataLost, kvstore.ErrTooLarge} {
		if errors.Is(err, kind) {
			return nil
		}
	}
	return err
}

// checkNewMetadata refuses to make an array of chunks that were put with a TTL before it.
func (g *arrayGuard) checkNewMetadata(ctx context.Context, key string) error {
	// The bytes of a stream, or of parts, are not known here. They are taken for an array's.
	if value := g.arriving[key]; len(value) > 0 && !zarrkey.Parse(key, value).IsArray {
		return nil
	}
	lasts, err := g.lasts(key)
	if err != nil || lasts && zarrkey.Parse(key, g.metadata[key].Value).IsArray {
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
			return unlessHidden(err)
		}
		if !entry.Info.Expires.IsZero() && slices.Contains(zarrkey.Owners(entry.Key), metadataKey) {
			return fmt.Errorf("%w: %.200q has a TTL, and would become a chunk of this array: %s", kvstore.ErrDenied, entry.Key, allowArraysAdvice)
		}
	}
	return nil
}
