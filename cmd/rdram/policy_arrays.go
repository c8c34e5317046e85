package main

import (
	"context"
	"fmt"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// changePolicy gives an order that sets or removes a policy, unless that would lift the guard from an
// array that may have lost chunks. Those would then read as the fill value, although nobody has accepted that.
func changePolicy(ctx context.Context, conn *connection, request *proto.AdminCommand) error {
	err := conn.with(ctx, func(ctx context.Context, store *client.Client) error { return checkArrays(ctx, store, request) })
	if err != nil {
		return err
	}
	return order(ctx, conn, request, awaitMap)
}

func checkArrays(ctx context.Context, store *client.Client, request *proto.AdminCommand) error {
	m, err := fetchMap(ctx, store.Path().Address)
	if err != nil {
		return err
	}
	prefix := string(request.GetPolicy().GetPrefix())
	var changed clustermap.Policies
	switch {
	case request.GetAction() == proto.AdminCommand_ACTION_SET_POLICY:
		changed, err = m.Policies.Changed(request.GetPolicy())
	case prefix == "":
		return nil // the leader refuses to remove that policy, and says why
	default:
		changed = m.Policies.Without(prefix)
	}
	liftsGuard := func(key string) bool {
		before, after := m.Policies.Of(key), changed.Of(key)
		return before.RefusesArrays() && !after.RefusesArrays() && !after.AllowArrays
	}
	if err != nil || !liftsGuard(prefix) {
		return err
	}
	return refuseArrays(ctx, store, prefix, liftsGuard)
}

// refuseArrays looks for an array with an affected key. Its metadata may lie outside the prefix.
func refuseArrays(ctx context.Context, store *client.Client, prefix string, affected func(key string) bool) error {
	refuse := func(metadata string) error {
		return fmt.Errorf("the array of %s may have lost chunks under the present policy, which would now read as the fill value; "+
			"remove it, or accept that with `rdram policy set PREFIX --allow-arrays`", quote(metadata))
	}
	// No chunk may be left under a prefix such as "scan/c/", so one is made up.
	for _, owner := range zarrkey.Owners(asFolder(prefix) + "0") {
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
