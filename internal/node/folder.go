package node

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto"
)

// dataFolder finds out what a data folder cannot know about itself: whether a running node uses a copy of it, whether it is
// about to join the wrong cluster, and whether its unsynced writes have survived. A node without a folder passes every check.
type dataFolder struct {
	config *Config

	// check sets these. label is the folder's label before this node opened it. addresses has that of the folder's previous
	// node, and then those to join. answers has what each of them said, or nil if it did not answer.
	label     store.Label
	addresses []string
	answers   []*proto.MapResponse
}

// check refuses a folder that is in use or belongs to another cluster, before anything in it has changed.
func (d *dataFolder) check(ctx context.Context) (err error) {
	if d.config.Store.Dir == "" {
		return nil
	}
	d.label, err = d.config.Store.Inspect()
	if err != nil || d.label.Address == "" {
		return d.wrap(err)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	d.addresses = append([]string{d.label.Address}, d.config.Membership.Join...)
	d.answers = make([]*proto.MapResponse, len(d.addresses))
	question := control.NewMapRequest(d.label.Cluster, math.MaxUint64)
	parallel.Each(len(d.answers), func(i int) {
		// A node that is not up yet will refuse this one later.
		d.answers[i], _ = control.Call(ctx, d.addresses[i], proto.NodeClient.Map, question)
	})
	// The folder's lock does not catch this case, because a copy has a lock of its own.
	if d.answers[0].GetIncarnation() == d.label.Node {
		return d.wrap(inUseAt(d.label.Address))
	}
	for i := 1; i < len(d.answers); i++ {
		if ours, theirs := d.label.Cluster, d.answers[i].GetCluster(); ours != 0 && theirs != 0 && ours != theirs {
			return d.wrap(fmt.Errorf("it belongs to a node of another cluster than that at %s (%016x, not %016x); "+
				"to join that one, name an empty folder", d.addresses[i], ours, theirs))
		}
	}
	return nil
}

// openStore returns the store of the node at address, with space as its memory.
func (d *dataFolder) openStore(space []byte, address string) (*store.Store, error) {
	c := d.config.Store
	if c.Dir != "" {
		c.Address, c.Boot, c.Logger = address, d.pageCacheID(), d.config.Logger
	}
	s, err := store.Open(space, c)
	return s, d.wrap(err)
}

// checkIdentity refuses an older copy of a running node's folder, which would vote under that node's name. The label of such a
// copy names an earlier incarnation, so it passes check. Only its identity, which is known once the store is open, shows it.
func (d *dataFolder) checkIdentity(identity uint64) error {
	for i, answer := range d.answers {
		if identity != 0 && answer.GetFolder() == identity {
			// The label names this node by now, so without the old one the next start would not know whom to ask.
			err := d.config.Store.RestoreLabel(d.label)
			return d.wrap(errors.Join(inUseAt(d.addresses[i]), err))
		}
	}
	return nil
}

func inUseAt(address string) error {
	return fmt.Errorf("another node is using it, or a copy of it, at %.300q; give each node its own", address)
}

// wrap adds the folder's path to an error that is not nil.
func (d *dataFolder) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("data folder %q: %w", d.config.Store.Dir, err)
}

// pageCacheID returns a text that changes whenever unsynced writes to the folder may have been lost, or "" if that cannot be
// known.
//
// After a crash of the process, the store relies on files that it wrote and did not sync, because the kernel's page cache
// still has them. A reboot empties that cache. So can a failed disk: the kernel drops the pages that it could not write, and
// the file system may be mounted afresh. A folder cannot record its own disk's failure, so the node does so in the user's
// state folder.
func (d *dataFolder) pageCacheID() string {
	boot, err := host.BootID()
	if err != nil {
		return ""
	}
	lastFailed, _ := os.ReadFile(d.failurePath()) // The file exists only if the disk has ever failed.
	return fmt.Sprintf("%016x", xxh3.Hash(append(boot, lastFailed...)))
}

// recordDiskFailure gives the folder's later incarnations another pageCacheID.
func (d *dataFolder) recordDiskFailure(incarnation clustermap.NodeID) {
	path := d.failurePath()
	err := os.MkdirAll(filepath.Dir(path), 0o700)
	if err == nil {
		err = os.WriteFile(path, []byte(incarnation.String()), 0o600)
	}
	if err != nil {
		d.config.Logger.Error("could not note that the disk has failed; reboot this machine before the node next uses the data folder",
			"error", err)
	}
}

// failurePath returns the file that names the last incarnation whose disk failed, or "" if the user has no state folder. The
// name depends on the machine too, because machines may share a home.
func (d *dataFolder) failurePath() string {
	state := d.config.Membership.StateDir
	if state == "" {
		return ""
	}
	folder, _ := filepath.Abs(d.config.Store.Dir) // If this fails, the folder cannot be opened either.
	return filepath.Join(state, fmt.Sprintf("disk-failure-%016x", xxh3.HashString(host.ID()+folder)))
}
