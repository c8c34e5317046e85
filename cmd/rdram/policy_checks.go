package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// checkPolicyChange refuses a change of policy after which existing keys would seem safer than they are:
//
//   - A policy that evicts or expires keys refuses Zarr arrays, so an array that has lost chunks under it cannot be read. If the
//     change ended that refusal, the lost chunks would read as the fill value although nobody had accepted that.
//   - A value that was written with 1 replica stays so. In a store, a node's failure would take it without an error.
func checkPolicyChange(ctx context.Context, store *client.Client, command *proto.AdminCommand) error {
	status, err := clusterStatus(ctx, store)
	if err != nil {
		return err
	}
	policies := clustermap.PoliciesOf(status)
	prefix := string(command.GetPolicy().GetPrefix())
	var changed clustermap.Policies
	switch {
	case command.GetAction() == proto.AdminCommand_ACTION_SET_POLICY:
		changed, err = policies.Changed(command.GetPolicy())
	case prefix == "":
		return nil // the leader refuses to remove that policy, and says why
	default:
		changed = policies.Without(prefix)
	}
	if err != nil {
		return err
	}
	stopsRefusing := func(key string) bool {
		before, after := policies.Of(key), changed.Of(key)
		return before.RefusesArrays() && !after.RefusesArrays() && !after.AllowArrays
	}
	becomesStore := func(key string) bool { return policies.Of(key).Cache && !changed.Of(key).Cache }
	// Only the keys that follow the prefix's own policy change, so the prefix stands for all of them.
	if stopsRefusing(prefix) {
		err = refuseArrays(ctx, store, prefix, stopsRefusing)
	}
	if err == nil && becomesStore(prefix) {
		err = refuseUnreplicated(ctx, store, prefix, becomesStore)
	}
	return err
}

// refuseUnreplicated fails if an affected key under prefix has an unreplicated value, or such a piece.
func refuseUnreplicated(ctx context.Context, store *client.Client, prefix string, affected func(key string) bool) error {
	var hasPieces bool
	for entry, err := range request.Entries(ctx, store, kvstore.Query{Prefix: prefix}) {
		if err == nil {
			err = refuseIfUnreplicated(entry, affected)
		}
		if err != nil {
			return err
		}
		hasPieces = hasPieces || (entry.Info.Striped || entry.Info.Versioned) && affected(entry.Key)
	}
	list := request.List{Query: kvstore.Query{Prefix: prefix}, Scope: request.HiddenKeys}
	for more := true; more; more = list.Start != "" {
		page, err := store.Stored().List(ctx, list)
		if errors.Is(err, compat.ErrMismatch) && !hasPieces {
			return nil // This release cannot list the cluster's hidden keys, but no stored value has any.
		} else if err != nil {
			return err
		}
		for _, entry := range page.Entries {
			if err := refuseIfUnreplicated(entry, affected); err != nil {
				return err
			}
		}
		list.Start = page.Next
	}
	return nil
}

func refuseIfUnreplicated(entry kvstore.Entry, affected func(key string) bool) error {
	if !request.IsUnreplicated(entry.Info.Generation) || !affected(entry.Key) {
		return nil
	}
	return fmt.Errorf("%s was written with 1 replica, and a store must not lose keys with a node; "+
		"remove such keys, or write them again after `rdram policy set PREFIX --replicas all`", quote(hidden.Owner(entry.Key)))
}

// refuseArrays fails if the store has an array with an affected key under prefix. The array's metadata may lie under
// the prefix, or above it if the prefix covers only chunks.
func refuseArrays(ctx context.Context, store *client.Client, prefix string, affected func(key string) bool) error {
	refuse := func(metadata string) error {
		return fmt.Errorf("the array of %s may have lost chunks under the present policy, which would now read as the fill value; "+
			"remove it, or accept that with `rdram policy set PREFIX --allow-arrays`", quote(metadata))
	}
	// No chunk may be left under a prefix such as "scan/c/", so ask about a made-up chunk.
	for _, owner := range zarrkey.Owners(zarrkey.Folder(prefix) + "0") {
		if _, err := store.Stat(ctx, owner); err == nil {
			return refuse(owner)
		}
	}
	for entry, err := range request.Entries(ctx, store, kvstore.Query{Prefix: prefix}) {
		if err != nil {
			return err
		}
		if zarrkey.IsMetadata(entry.Key) && affected(entry.Key) {
			return refuse(entry.Key)
		}
	}
	return nil
}
