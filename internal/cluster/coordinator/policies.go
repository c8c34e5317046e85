package coordinator

import (
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto"
)

// SetPolicy makes a prefix's policy, or changes it.
func SetPolicy(d *partition.Draft, change *proto.PolicyChange) error {
	if change == nil {
		return errors.New("the order names no policy")
	}
	p := partition.Policy{Prefix: string(change.GetPrefix())}
	if i, found := d.Policies.Find(p.Prefix); found {
		p = d.Policies[i]
	} else if len(d.Policies) >= partition.MaxPolicies {
		return fmt.Errorf("a cluster has at most %d policies", partition.MaxPolicies)
	}
	if change.Mode != nil {
		if err := p.SetMode(change.GetMode()); err != nil {
			return err
		}
	}
	if change.TtlNanos != nil {
		p.TTL = time.Duration(change.GetTtlNanos())
	}
	if change.QuotaBytes != nil {
		p.Quota = change.GetQuotaBytes()
	}
	if change.AllowArrays != nil {
		p.Arrays = change.GetAllowArrays()
	}
	if err := p.Check(); err != nil {
		return err
	}
	d.SetPolicies(d.Policies.With(p))
	return nil
}

// RemovePolicy leaves a prefix's keys to the policy of a shorter one.
func RemovePolicy(d *partition.Draft, prefix string) error {
	if prefix == "" {
		return errors.New("the empty prefix always has a policy; set it instead")
	} else if _, found := d.Policies.Find(prefix); !found {
		return fmt.Errorf("prefix %.200q has no policy of its own; see `rdram policy`", prefix)
	}
	d.SetPolicies(d.Policies.Without(prefix))
	return nil
}
