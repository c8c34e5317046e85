package copier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/object"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// Keys is a key or a folder of keys, as a [Source] or a [Target].
type Keys struct {
	Store *client.Client
	// Addresses are those by which the user reaches the cluster.
	Addresses string
	Path      string
}

func (k Keys) path() string { return k.Path }
func (k Keys) url() string  { return "rdram://" + k.Addresses + "/" + zarrkey.Folder(k.Path) }
func (k Keys) isFar() bool  { return false }
func (k Keys) close()       {}

func entryOfKey(key string, info kvstore.Info) entry {
	e := entry{name: key, size: info.Size, revision: info.Generation.String()}
	// A backed prefix lists a key that is only in its bucket with no generation.
	if info.Generation == (kvstore.Generation{}) {
		e.revision, e.isIncomparable = "", true
	}
	if info.Versioned {
		e.refusal, e.isIncomparable = compound.ErrVersioned, true
	}
	return e
}

func (k Keys) stat(ctx context.Context) (entry, error) {
	info, err := k.Store.Stat(ctx, k.Path)
	if err == nil {
		return entryOfKey(k.Path, info), nil
	}
	// The store has no folders, so look for any key below this one to tell that the user forgot -r.
	if page, _ := k.Store.List(ctx, kvstore.Query{Prefix: zarrkey.Folder(k.Path), Limit: 1}); len(page.Entries) > 0 {
		return entry{}, fmt.Errorf("%s %w", quote(k.Path), ErrIsFolder)
	}
	return entry{}, about("copy", k.Path, err)
}

func (k Keys) list(ctx context.Context) (folder string, entries []entry, err error) {
	folder = zarrkey.Folder(k.Path)
	for found, err := range request.Entries(ctx, k.Store, kvstore.Query{Prefix: folder}) {
		if err != nil {
			return "", nil, err
		}
		if !IsPathInside(found.Key[len(folder):]) {
			return "", nil, fmt.Errorf("key %s is no path inside the target folder; nothing was copied", quote(found.Key))
		}
		entries = append(entries, entryOfKey(found.Key, found.Info))
	}
	if len(entries) == 0 {
		return "", nil, about("copy", folder, kvstore.ErrNotFound)
	}
	return folder, entries, nil
}

// open pins one generation, so a concurrent put cannot give a mix of two values.
func (k Keys) open(ctx context.Context, key string) (io.ReadCloser, entry, error) {
	value, info, err := k.Store.NewReader(ctx, key)
	if err != nil {
		return nil, entry{}, err
	}
	return value, entryOfKey(key, info), nil
}

func (k Keys) readMetadata(ctx context.Context, key string) ([]byte, error) {
	return zarrkey.Reader(ctx, k.Store)(key)
}

// policies returns the cluster's policies. A client of another release has no map, and takes them from the status.
func (k Keys) policies(ctx context.Context) (clustermap.Policies, error) {
	m, err := k.Store.Stored().Map(ctx)
	if errors.Is(err, compat.ErrMismatch) {
		status, err := control.Status(ctx, k.Store.Path().Address)
		return clustermap.PoliciesOf(status.GetCluster()), err
	} else if err != nil {
		return nil, err
	}
	return m.Policies, nil
}

// checkDurable asks the nodes, so that nothing is copied before the refusal.
func (k Keys) checkDurable(ctx context.Context, keys []string) error {
	policies, err := k.policies(ctx)
	if err != nil {
		return err
	}
	var checks []kvstore.Read
	for _, key := range keys {
		// A backed prefix loses no key, and would ask its bucket about each.
		if policies.BackingOf(key) == nil {
			checks = append(checks, kvstore.Read{Key: key, Options: []kvstore.ReadOption{request.NonEvictableRead}})
		}
	}
	_ = k.Store.StatBatch(ctx, checks) // only ErrDenied matters here; the copy meets any other error itself
	for _, check := range checks {
		if errors.Is(check.Err, kvstore.ErrDenied) {
			return about("copy", check.Key, check.Err)
		}
	}
	return nil
}

// CheckApart fails if a backed prefix makes this folder and a bucket's folder share objects. A copy between the two would delete its
// own source, when it closes an array or mirrors.
func (k Keys) CheckApart(ctx context.Context, other object.URL) error {
	policies, err := k.policies(ctx)
	if err != nil {
		return err
	}
	folder, theirs := zarrkey.Folder(k.Path), other.Folder().String()
	for _, policy := range policies.Backed(folder) {
		ours := policy.Backing + folder[min(len(policy.Prefix), len(folder)):]
		if strings.HasPrefix(ours, theirs) || strings.HasPrefix(theirs, ours) {
			return fmt.Errorf("prefix %s is backed by %s, so the source and the target overlap; nothing was copied, see rdram flush and rdram refresh",
				quote(policy.Prefix), quote(policy.Backing))
		}
	}
	return nil
}

func (k Keys) checkNames(keys []string) error {
	for _, key := range keys {
		if len(key) > kvstore.MaxKeySize {
			return fmt.Errorf("the key %s is longer than %d bytes", quote(key), kvstore.MaxKeySize)
		}
	}
	return nil
}

func (k Keys) survey(ctx context.Context, keys, folders []string) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		q := kvstore.Query{Prefix: sharedStart(keys, folders)}
		q.Start, q.End = span(keys, folders)
		for found, err := range request.Entries(ctx, k.Store, q) {
			e := entryOfKey(found.Key, found.Info)
			// A copy starts a value's time to live anew, which skipping it would not.
			e.isIncomparable = e.isIncomparable || !found.Info.Expires.IsZero()
			if !yield(e, err) {
				return
			}
		}
	}
}

// write states the size first, so that a value that cannot fit fails before any byte is sent. For a part of an array the node checks
// the policy again, in case it changed during the copy.
func (k Keys) write(ctx context.Context, it *item, body io.Reader, size int64) (entry, error) {
	options := []kvstore.WriteOption{request.ExpectSize(size)}
	if it.isInArray {
		options = append(options, request.NonEvictableWrite)
	}
	w, err := k.Store.NewWriter(ctx, it.name, options...)
	if err != nil {
		return entry{}, err
	}
	defer w.Abort()
	var info kvstore.Info
	info.Size, err = transfer(ctx, w, body)
	if err != nil {
		return entry{}, err
	}
	info.Generation, err = w.Commit()
	return entryOfKey(it.name, info), err
}

func (k Keys) remove(ctx context.Context, key string) error     { return k.Store.Delete(ctx, key) }
func (k Keys) closeArray(ctx context.Context, key string) error { return k.remove(ctx, key) }
