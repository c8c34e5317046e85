package client

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
)

var errRolledBack = fmt.Errorf("%w: the node has been restarted on an older copy of its data folder; connect again to use that", kvstore.ErrDataLost)

// rollbackDetector remembers how many changes the data folder of a single node has saved. If that node restarts on an
// older copy of its folder, there is no other node to notice, so its clients have to.
//
// The follower judges each new incarnation of the node, and no call reaches one before that. Otherwise a call could read an
// old value, or add the changes of the new incarnation to the count by which it is judged.
type rollbackDetector struct {
	folder uint64
	saved  atomic.Uint64
}

// onlyFolder returns the data folder that all nodes have, or 0 if they differ.
func onlyFolder[Node any](nodes []Node, folderOf func(Node) uint64) uint64 {
	if len(nodes) == 0 {
		return 0
	}
	folder := folderOf(nodes[0])
	if slices.ContainsFunc(nodes, func(other Node) bool { return folderOf(other) != folder }) {
		return 0
	}
	return folder
}

// rollbackDetectorFor returns the detector for a cluster's only folder, or nil for 0. It returns last if that has this folder.
func rollbackDetectorFor(folder uint64, last *rollbackDetector) *rollbackDetector {
	switch {
	case folder == 0:
		return nil
	case last.watches(folder):
		return last
	default:
		return &rollbackDetector{folder: folder}
	}
}

// watches reports whether the detector is that of a folder. It accepts a nil detector.
func (d *rollbackDetector) watches(folder uint64) bool { return d != nil && d.folder == folder }

// noteSaved records that the folder has saved at least so many changes. It accepts a nil detector.
func (d *rollbackDetector) noteSaved(changes uint64) {
	for d != nil {
		old := d.saved.Load()
		if changes <= old || d.saved.CompareAndSwap(old, changes) {
			return
		}
	}
}

// selfDescription is what a node says of itself, in the private protocol or in the stable service.
type selfDescription interface {
	GetIncarnation() uint64
	GetFolder() uint64
	GetResumedChanges() uint64
}

// isUnjudged reports whether a node is an incarnation on the watched folder that the follower has not yet accepted.
func (r *routes) isUnjudged(node selfDescription) bool {
	id := clustermap.NodeID(node.GetIncarnation())
	isInMap := r.m != nil && r.m.Member(id) != nil
	isInView := r.stable != nil && r.stable.incarnation == id
	return r.rollback.watches(node.GetFolder()) && !isInMap && !isInView
}

// showsRollback reports whether a node is a new incarnation on the watched folder, which began with fewer changes than an
// earlier incarnation had saved.
func (r *routes) showsRollback(node selfDescription) bool {
	return r.isUnjudged(node) && node.GetResumedChanges() < r.rollback.saved.Load()
}

// isRolledBack reports whether the follower has found a rollback.
func (r *routes) isRolledBack() bool {
	return errors.Is(r.gone, errRolledBack) || r.stable != nil && errors.Is(r.stable.gone, errRolledBack)
}
