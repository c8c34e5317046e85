package coordinator

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// SetPolicy makes a prefix's policy, or changes it.
func SetPolicy(d *clustermap.Draft, change *proto.PolicyChange) error {
	if change == nil {
		return errors.New("the order names no policy")
	}
	changed, err := d.Policies.Changed(change)
	if err != nil {
		return err
	}
	d.SetPolicies(changed)
	return nil
}

// RemovePolicy leaves a prefix's keys to the policy of a shorter one.
func RemovePolicy(d *clustermap.Draft, prefix string) error {
	if prefix == "" {
		return errors.New("the empty prefix always has a policy; set it instead")
	} else if _, found := d.Policies.Find(prefix); !found {
		return fmt.Errorf("prefix %.200q has no policy of its own; see `rdram policy`", prefix)
	}
	d.SetPolicies(d.Policies.Without(prefix))
	return nil
}
