package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/object"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// This file has the steps by which a prefix gets a backing and loses it, and `rdram refresh`.

// parseBacking reads the value of --backing. It returns a folder's URL in the form that a policy has, or "" for none.
func parseBacking(text string) (*string, error) {
	if isNone(text) {
		return new(string), nil
	}
	u, err := object.ParseURL(strings.TrimSpace(text))
	return new(u.Folder().String()), err
}

// changeBacking is changePolicy for a change that has a backing. With force, a backing goes although the bucket may lack writes.
func changeBacking(ctx context.Context, conn *connection, change *proto.PolicyChange, force bool) error {
	prefix := string(change.GetPrefix())
	var status *proto.ClusterStatus
	var before clustermap.Policy
	err := conn.withAnyPath(ctx, func(ctx context.Context, store *client.Client) (err error) {
		status, err = clusterStatus(ctx, store)
		if err != nil {
			return err
		}
		policies := clustermap.PoliciesOf(status)
		i, found := policies.Find(prefix)
		if found {
			before = policies[i]
		}
		if before.Backing != "" && change.GetBacking() == "" {
			// A detach needs the private protocol, and must not begin unless it can finish.
			_, err := store.Stored().Map(ctx)
			return err
		}
		if before.Backing != "" || change.GetBacking() == "" {
			return nil
		}
		if _, err := policies.Changed(change); err != nil {
			return err
		}
		return refuseKeys(ctx, store, prefix)
	})
	if err == nil && before.Backing != "" && change.GetBacking() == "" {
		err = detach(ctx, conn, prefix, before.Detaching, force)
	}
	if err == nil {
		err = changePolicy(ctx, conn, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
	}
	if err != nil || before.Backing != "" || change.GetBacking() == "" {
		return err
	}
	// A client learns from its next read lease that a miss in a node's memory proves nothing any more.
	return retry.Sleep(ctx, leaseWait(status))
}

// refuseKeys keeps a prefix that has keys from getting a backing. They would replace the bucket's objects, unasked.
func refuseKeys(ctx context.Context, store *client.Client, prefix string) error {
	for entry, err := range request.Entries(ctx, store, kvstore.Query{Prefix: prefix}) {
		if err != nil {
			return err
		}
		return fmt.Errorf("a prefix must be empty to get a backing, and this one has %s; "+
			"copy its keys to the bucket with `rdram cp -r`, and remove them", quote(entry.Key))
	}
	return nil
}

// detach empties the memory of a backed prefix, so that its backing can go. What memory has is an arbitrary part of the bucket, and
// an array would read the other chunks as its fill value. detach can be interrupted, and run again.
func detach(ctx context.Context, conn *connection, prefix string, hasBegun, force bool) error {
	flush := func(ctx context.Context, store *client.Client) error {
		if force {
			return nil
		}
		if err := store.FlushPrefix(ctx, prefix); err != nil {
			return fmt.Errorf("%w; --force gives up the writes that the bucket lacks", err)
		}
		return nil
	}
	// The first flush finds a bucket that fails while the prefix is still in use. The second covers the writes in between.
	if !hasBegun {
		if err := conn.with(ctx, flush); err != nil {
			return err
		}
	}
	change := &proto.PolicyChange{Prefix: []byte(prefix), Detach: true}
	if err := sendAdmin(ctx, conn, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change}, awaitMap); err != nil {
		return err
	}
	return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		if err := flush(ctx, store); err != nil {
			return err
		}
		if _, err := compound.RemoveResident(ctx, store.Stored(), prefix, request.RemoveFromMemory); err != nil {
			return err
		}
		return removeWatermarks(ctx, store, prefix)
	})
}

// removeWatermarks deletes the hidden keys in which the nodes have recorded what they have written back.
func removeWatermarks(ctx context.Context, store *client.Client, prefix string) error {
	list := request.List{Query: kvstore.Query{Prefix: hidden.Prefix(prefix) + string(rune(hidden.Watermark))}, Scope: request.Leases}
	for more := true; more; more = list.Start != "" {
		page, err := store.Stored().List(ctx, list)
		if err != nil {
			return err
		}
		deletes := make([]compound.Write, len(page.Entries))
		for i, entry := range page.Entries {
			deletes[i] = compound.Write{Key: entry.Key, Delete: true}
		}
		if err := store.Stored().Write(ctx, deletes); err != nil {
			return err
		}
		list.Start = page.Next
	}
	return nil
}

// newRefresh returns `rdram refresh`.
func newRefresh() *cobra.Command {
	command := &cobra.Command{
		Use:   "refresh PREFIX",
		Short: "Read a backed prefix from its bucket again, to see what others have changed",
		Long: "Write back the keys with a prefix that a bucket backs, and then evict them. Later reads fetch them again,\n" +
			"and so see what others have changed in the bucket. The prefix may be any part of a backed one.",
		Args: cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.ValidArgsFunction = conn.completeKey
	command.RunE = conn.action(func(ctx context.Context, store *client.Client, args []string) error {
		kept, err := store.Refresh(ctx, args[0])
		if err == nil && kept > 0 {
			return fmt.Errorf("%d keys stay as they are, because they are held or have just been written", kept)
		}
		return err
	})
	return command
}
