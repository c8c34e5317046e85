package client

import (
	"slices"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// witness remembers how far the data folder of a single node has come. No other node
// could tell if that folder came back older than it was, so its clients have to.
type witness struct {
	folder uint64
	saved  atomic.Uint64
}

// witnessFor returns nil unless one data folder is the whole cluster. It keeps the last witness if that is of the same folder.
func witnessFor(m *clustermap.Map, last *witness) *witness {
	if len(m.Members) == 0 {
		return nil
	}
	folder := m.Members[0].Folder
	switch {
	case folder == 0 || slices.ContainsFunc(m.Members, func(other clustermap.Member) bool { return other.Folder != folder }):
		return nil
	case last != nil && last.folder == folder:
		return last
	default:
		return &witness{folder: folder}
	}
}

// saw notes how many changes the folder has had. It accepts a nil witness.
func (w *witness) saw(changes uint64) {
	for w != nil {
		old := w.saved.Load()
		if changes <= old || w.saved.CompareAndSwap(old, changes) {
			return
		}
	}
}

// rolledBack reports whether an answer is from a new run on the folder, which began with fewer changes than an earlier one had saved.
func (r *routes) rolledBack(a answer) bool {
	w := r.witness
	return w != nil && a.GetFolder() == w.folder && r.m.Member(clustermap.NodeID(a.GetIncarnation())) == nil && a.GetResumedChanges() < w.saved.Load()
}
