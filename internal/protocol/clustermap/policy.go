package clustermap

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/proto"
)

// Limits of the policies. Each write is compared with all of them.
const (
	MaxPolicies     = 128
	MaxPolicyPrefix = 1 << 10
)

// Policy is that of the keys that start with a prefix, unless a longer prefix has one. The zero Policy keeps all for good.
type Policy struct {
	Prefix string
	// Cache allows eviction.
	Cache bool
	// AllowArrays allows them although their chunks may vanish.
	AllowArrays bool
	// TTL is that of a write that names none. Zero is none.
	TTL time.Duration
	// Quota bounds the bytes of all keys with the prefix, whatever their own policies. Zero is none.
	Quota int64
}

// Check refuses a policy with a part that is out of bounds.
func (p *Policy) Check() error {
	switch {
	case len(p.Prefix) > MaxPolicyPrefix:
		return fmt.Errorf("a prefix of %d bytes; the limit of a policy's is %d", len(p.Prefix), MaxPolicyPrefix)
	case p.TTL < 0 || p.Quota < 0:
		return fmt.Errorf("TTL %v and quota %d must not be negative", p.TTL, p.Quota)
	}
	return nil
}

// RefusesArrays reports whether keys may vanish, and nobody has said that arrays may be kept there anyway.
func (p *Policy) RefusesArrays() bool { return (p.Cache || p.TTL > 0) && !p.AllowArrays }

// The words for a policy's Cache.
const (
	ModeStore = "store"
	ModeCache = "cache"
)

// Mode returns the word for Cache.
func (p *Policy) Mode() string {
	if p.Cache {
		return ModeCache
	}
	return ModeStore
}

// SetMode sets Cache from its word.
func (p *Policy) SetMode(text string) error {
	mode := strings.ToLower(strings.TrimSpace(text))
	if mode != ModeStore && mode != ModeCache {
		return fmt.Errorf("mode %.100q is not %s or %s", text, ModeStore, ModeCache)
	}
	p.Cache = mode == ModeCache
	return nil
}

// Policies are in the order of their prefixes, and never change once they are shared.
type Policies []Policy

// Of returns a key's.
func (all Policies) Of(key string) Policy {
	for _, p := range slices.Backward(all) {
		if strings.HasPrefix(key, p.Prefix) {
			return p
		}
	}
	return Policy{}
}

// Find returns where a prefix's own policy is, or would be.
func (all Policies) Find(prefix string) (int, bool) {
	return slices.BinarySearchFunc(all, prefix, func(p Policy, prefix string) int { return strings.Compare(p.Prefix, prefix) })
}

// With returns the policies with one more, or one replaced.
func (all Policies) With(p Policy) Policies {
	all = all.Without(p.Prefix)
	i, _ := all.Find(p.Prefix)
	return slices.Insert(all, i, p)
}

// Changed returns the policies with a prefix's own made, or changed.
func (all Policies) Changed(change *proto.PolicyChange) (Policies, error) {
	p := Policy{Prefix: string(change.GetPrefix())}
	if i, found := all.Find(p.Prefix); found {
		p = all[i]
	} else if len(all) >= MaxPolicies {
		return nil, fmt.Errorf("a cluster has at most %d policies", MaxPolicies)
	}
	if change.Mode != nil {
		if err := p.SetMode(change.GetMode()); err != nil {
			return nil, err
		}
	}
	if change.TtlNanos != nil {
		p.TTL = time.Duration(change.GetTtlNanos())
	}
	if change.QuotaBytes != nil {
		p.Quota = change.GetQuotaBytes()
	}
	if change.AllowArrays != nil {
		p.AllowArrays = change.GetAllowArrays()
	}
	if err := p.Check(); err != nil {
		return nil, err
	}
	return all.With(p), nil
}

// Without returns the policies but for a prefix's.
func (all Policies) Without(prefix string) Policies {
	return slices.DeleteFunc(slices.Clone(all), func(p Policy) bool { return p.Prefix == prefix })
}

// Evict reports whether any key may be evicted.
func (all Policies) Evict() bool {
	return slices.ContainsFunc(all, func(p Policy) bool { return p.Cache })
}

// OnlyCache reports whether every key may be.
func (all Policies) OnlyCache() bool {
	return all.Of("").Cache && !slices.ContainsFunc(all, func(p Policy) bool { return !p.Cache })
}
