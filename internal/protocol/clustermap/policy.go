package clustermap

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/proto"
)

// Limits of the policies. They are small because finding a key's policy compares the key with every prefix.
const (
	MaxPolicies     = 128
	MaxPolicyPrefix = 1 << 10
)

// Policy says how the keys that start with a prefix are treated, unless a longer prefix has a policy of its own. The
// zero Policy keeps every key for good, with no quota.
//
// The struct must stay comparable. To add a field, follow "Add a policy" in docs/design.md.
type Policy struct {
	Prefix string
	// Cache allows the keys to be evicted.
	Cache bool
	// AllowArrays allows Zarr arrays under the prefix even if their chunks may be evicted or expire.
	AllowArrays bool
	// Unreplicated has only the primary keep the values of later writes. Only a cache may have it.
	Unreplicated bool
	// TTL applies to each write that has no TTL of its own. Zero means no expiry.
	TTL time.Duration
	// Quota limits the bytes of all keys with the prefix, even those that have another policy. Zero means no limit.
	Quota int64
	// Backing is the URL of the folder in a bucket that has the prefix's keys, or is empty.
	Backing string
	// Detaching refuses writes and fetches, so that memory can be emptied before the backing is taken away.
	Detaching bool
}

// Check returns an error if a field is out of bounds.
func (p *Policy) Check() error {
	switch {
	case len(p.Prefix) > MaxPolicyPrefix:
		return fmt.Errorf("a prefix of %d bytes; the limit of a policy's is %d", len(p.Prefix), MaxPolicyPrefix)
	case p.TTL < 0 || p.Quota < 0:
		return fmt.Errorf("TTL %v and quota %d must not be negative", p.TTL, p.Quota)
	case p.Unreplicated && !p.Cache:
		return errors.New("only a cache may have 1 replica, since a node's failure then takes its keys without an error; " +
			"add --mode cache, or --replicas all")
	}
	return p.checkBacking()
}

// Evicts reports whether keys may be evicted: any of a cache, and the clean ones of a backed prefix.
func (p *Policy) Evicts() bool { return p.Cache || p.Backing != "" }

// RefusesArrays reports whether Zarr arrays are refused, because keys may vanish and AllowArrays is not set. An array
// would silently read a missing chunk as its fill value.
func (p *Policy) RefusesArrays() bool { return (p.Cache || p.TTL > 0) && !p.AllowArrays }

// The modes of a policy, which are how users name the two values of [Policy.Cache].
const (
	ModeStore = "store"
	ModeCache = "cache"
)

// Mode returns [ModeCache] or [ModeStore].
func (p *Policy) Mode() string {
	if p.Cache {
		return ModeCache
	}
	return ModeStore
}

// SetMode sets Cache from the name of a mode, ignoring case and surrounding space.
func (p *Policy) SetMode(text string) error {
	mode := strings.ToLower(strings.TrimSpace(text))
	if mode != ModeStore && mode != ModeCache {
		return fmt.Errorf("mode %.100q is not %s or %s", text, ModeStore, ModeCache)
	}
	p.Cache = mode == ModeCache
	return nil
}

// Policies is sorted by prefix, with at most one policy for each. It never changes once it is shared, so the methods
// that edit it return a copy.
type Policies []Policy

// PoliciesOf returns the policies that a cluster's status shows.
func PoliciesOf(status *proto.ClusterStatus) (all Policies) {
	for _, p := range status.GetPolicies() {
		all = all.With(Policy{
			Prefix: string(p.GetUse().GetPrefix()), Cache: p.GetMode() == ModeCache, AllowArrays: p.GetAllowArrays(),
			Unreplicated: p.GetUnreplicated(), TTL: time.Duration(p.GetTtlNanos()), Quota: p.GetQuotaBytes(),
			Backing: p.GetBacking(), Detaching: p.GetDetaching(),
		})
	}
	return all
}

// Of returns the policy of the longest prefix that a key starts with, or the zero Policy if there is none.
func (all Policies) Of(key string) Policy {
	// A prefix sorts before its extensions, so the last match is the longest.
	for _, p := range slices.Backward(all) {
		if strings.HasPrefix(key, p.Prefix) {
			return p
		}
	}
	return Policy{}
}

// Find returns the index of the policy for exactly this prefix, or where it would be inserted, and whether it exists.
func (all Policies) Find(prefix string) (int, bool) {
	return slices.BinarySearchFunc(all, prefix, func(p Policy, prefix string) int { return strings.Compare(p.Prefix, prefix) })
}

// With returns a copy in which p is added, or replaces the policy with the same prefix.
func (all Policies) With(p Policy) Policies {
	all = all.Without(p.Prefix)
	i, _ := all.Find(p.Prefix)
	return slices.Insert(all, i, p)
}

// Changed returns a copy with an operator's change applied. Fields that the change leaves unset keep their values. A
// prefix that had no policy starts from the zero Policy, not from the policy of a shorter prefix.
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
	if change.Replicas != nil {
		p.Unreplicated = change.GetReplicas() == 1
	}
	if err := p.changeBacking(change); err != nil {
		return nil, err
	}
	if err := cmp.Or(p.Check(), all.checkNeighbours(&p)); err != nil {
		return nil, err
	}
	return all.With(p), nil
}

// Without returns a copy that has no policy for exactly this prefix.
func (all Policies) Without(prefix string) Policies {
	return slices.DeleteFunc(slices.Clone(all), func(p Policy) bool { return p.Prefix == prefix })
}

// Evict reports whether any policy allows eviction.
func (all Policies) Evict() bool {
	return slices.ContainsFunc(all, func(p Policy) bool { return p.Evicts() })
}

// HasUnreplicated reports whether any policy asks for one replica.
func (all Policies) HasUnreplicated() bool {
	return slices.ContainsFunc(all, func(p Policy) bool { return p.Unreplicated })
}

// OnlyCache reports whether every possible key may be evicted.
func (all Policies) OnlyCache() bool {
	return all.Of("").Cache && !slices.ContainsFunc(all, func(p Policy) bool { return !p.Cache })
}

// RoomFor returns about the most bytes that keys under the same policies as this one could have, if the cluster had no others.
func (m *Map) RoomFor(key string) (room int64) {
	members := m.UpMembers()
	for _, member := range members {
		room += int64(member.Capacity)
	}
	if !m.Policies.Of(key).Unreplicated {
		room /= int64(max(min(m.Replicas, len(members)), 1))
	}
	for _, p := range m.Policies {
		if p.Quota > 0 && strings.HasPrefix(key, p.Prefix) {
			room = min(room, p.Quota)
		}
	}
	return room
}
