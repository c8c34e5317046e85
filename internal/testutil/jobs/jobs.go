// Package jobs uses each feature of the product as a program would, and checks every result. The soak runs all jobs in each of its
// rounds, on one client that it never restarts.
//
// A job works while the cluster is healthy, because some features may fail during a fault. It then leaves a check, which runs after
// the round's faults, and finds any acknowledged write that they have lost or changed.
//
// Each job has a file, and a prefix of keys, of its own. Its keys and values differ from round to round, so that a stale value
// fails the check, and anything that the product keeps for each key adds up. Its check removes them, so the store does not grow.
package jobs

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// Cluster says how the jobs reach a cluster. Credentials, also those for buckets, come from the environment.
type Cluster struct {
	// Address is a node's. That node must serve stock TensorStore under [GatewayPrefix].
	Address string
	// Rdram is the path of the command, and Scratch is a folder for local files.
	Rdram, Scratch string
	// S3 and GCS are the URLs of a folder in a bucket of each kind.
	S3, GCS string
}

// A job does its work, and returns the check to run after the faults.
type job func(context.Context, *run) (check func(context.Context) error, _ error)

// all has the jobs by the first part of their keys.
var all = map[string]job{
	"arrays": arrays, "backup": backup, "batches": batches, "cache": cache, "collectives": collectives, "conditions": conditions,
	"copy": copyFolders, "expiry": expiry, "gcs": backedByGCS, "holds": holds, "kvcache": replicatedBlocks, "quota": quota,
	"s3": backedByS3, "stable": stableService, "streams": streams, "striped": striped, "unreplicated": unreplicatedBlocks,
	"versions": commitVersions, "waits": waits, gatewayJob: gateway,
}

// run is one job in one round.
type run struct {
	*client.Client
	Cluster
	// prefix starts the job's keys, and ends in a slash.
	prefix string
	round  uint64
}

// Round is the jobs that have done their work, and have yet to be checked.
type Round struct {
	checks map[string]func(context.Context) error
}

// Work runs all jobs at once. The cluster must be healthy, with no partition moving. Each round needs a number of its own.
func Work(ctx context.Context, c *client.Client, cluster Cluster, number uint64) (*Round, error) {
	round := &Round{checks: map[string]func(context.Context) error{}}
	var mu sync.Mutex
	err := forEachJob(func(name string) error {
		r := &run{Client: c, Cluster: cluster, prefix: fmt.Sprint(name, "/", number, "/"), round: number}
		check, err := all[name](ctx, r)
		mu.Lock()
		defer mu.Unlock()
		round.checks[name] = func(ctx context.Context) error {
			if err := check(ctx); err != nil {
				return err
			}
			return r.removeKeys(ctx)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return round, nil
}

// Check checks what the jobs have left in the cluster, which must be healthy again, and removes it.
func (r *Round) Check(ctx context.Context) error {
	return forEachJob(func(name string) error { return r.checks[name](ctx) })
}

// forEachJob calls do for all jobs at once. Its error has only the text of theirs, since no kind of error excuses a job.
func forEachJob(do func(name string) error) error {
	failures := make(chan error, len(all))
	for name := range all {
		go func() {
			err := do(name)
			if err != nil {
				err = fmt.Errorf("job %s: %s", name, err.Error())
			}
			failures <- err
		}()
	}
	var joined error
	for range all {
		joined = errors.Join(joined, <-failures)
	}
	return joined
}

func (r *run) key(name any) string { return fmt.Sprint(r.prefix, name) }

// id returns the id of this round's value with a number, for package pattern.
func (r *run) id(number int) uint64 { return r.round<<20 + uint64(number) + 1 }

func (r *run) value(number, size int) []byte { return pattern.New(r.id(number), size) }

// wantValue checks that got is the value with a number.
func (r *run) wantValue(what string, got []byte, number int) error {
	if id := pattern.Identify(got); id != r.id(number) {
		return fmt.Errorf("%s has %d bytes of write %#x, want write %#x", what, len(got), id, r.id(number))
	}
	return nil
}

// wantStored checks that a key has the value with a number.
func (r *run) wantStored(ctx context.Context, key string, number int) error {
	got, _, err := r.Get(ctx, key)
	if err != nil {
		return fmt.Errorf("get %s: %w", key, err)
	}
	return r.wantValue(key, got, number)
}

// wantError checks that err is of a kind.
func wantError(what string, err, kind error) error {
	if !errors.Is(err, kind) {
		return fmt.Errorf("%s gave %q, want %q", what, fmt.Sprint(err), kind.Error())
	}
	return nil
}

// putAll stores the value with number i and sizes[i] bytes under the key prefix + i.
func (r *run) putAll(ctx context.Context, prefix string, sizes []int) error {
	batch := make([]kvstore.Write, len(sizes))
	for i, size := range sizes {
		batch[i] = kvstore.Write{Key: fmt.Sprint(prefix, i), Value: r.value(i, size)}
	}
	return r.PutBatch(ctx, batch)
}

// wantAll checks that a prefix has the keys and values of putAll, and no others.
func (r *run) wantAll(ctx context.Context, prefix string, sizes []int) error {
	keys := make([]string, len(sizes))
	for i := range sizes {
		keys[i] = fmt.Sprint(prefix, i)
		if err := r.wantStored(ctx, keys[i], i); err != nil {
			return err
		}
	}
	return r.wantListed(ctx, kvstore.Query{Prefix: prefix}, slices.Sorted(slices.Values(keys)))
}

// wantListed checks the keys on all pages of a listing.
func (r *run) wantListed(ctx context.Context, query kvstore.Query, want []string) error {
	var got []string
	for more := true; more; more = query.Start != "" {
		page, err := r.List(ctx, query)
		if err != nil {
			return fmt.Errorf("list %s: %w", query.Prefix, err)
		}
		for _, entry := range page.Entries {
			got = append(got, entry.Key)
		}
		query.Start = page.Next
	}
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s lists %q, want %q", query.Prefix, got, want)
	}
	return nil
}

func (r *run) deletePrefix(ctx context.Context, prefix string) error {
	return r.DeleteRange(ctx, prefix, kvstore.PrefixEnd(prefix))
}

func (r *run) removeKeys(ctx context.Context) error {
	if err := r.deletePrefix(ctx, r.prefix); err != nil {
		return err
	}
	return r.wantListed(ctx, kvstore.Query{Prefix: r.prefix}, nil)
}

// rdram runs the command against the cluster's node.
func (r *run) rdram(ctx context.Context, args ...string) error {
	output, err := exec.CommandContext(ctx, r.Rdram, append(args, "--addr", r.Address, "--devices=none")...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("rdram %q: %w: %s", args, err, output)
	}
	return nil
}

// setPolicy gives the job's prefix a policy, with the flags of `rdram policy set`.
func (r *run) setPolicy(ctx context.Context, flags ...string) error {
	return r.rdram(ctx, append([]string{"policy", "set", r.prefix}, flags...)...)
}

// removePolicy removes the job's keys, and then its policy.
func (r *run) removePolicy(ctx context.Context) error {
	if err := r.removeKeys(ctx); err != nil {
		return err
	}
	return r.rdram(ctx, "policy", "rm", r.prefix)
}

// errMiss means that a cache lacks a key that it should have unless a partition has failed over.
var errMiss = errors.New("a key is missing")

// unlessFailedOver calls try, and calls it again if it has failed with errMiss while a partition changed its primary. A busy machine
// can cause that without any fault, and it rightly ends holds and loses unreplicated values.
func (r *run) unlessFailedOver(try func() error) (err error) {
	for range 3 {
		before, mapErr := r.Nodes().Map()
		err = try()
		after, laterMapErr := r.Nodes().Map()
		if mapErr != nil || laterMapErr != nil || !errors.Is(err, errMiss) {
			return errors.Join(err, mapErr, laterMapErr)
		}
		if slices.EqualFunc(before.Partitions, after.Partitions, func(a, b clustermap.Partition) bool { return a.Epoch == b.Epoch }) {
			break
		}
	}
	return err
}
