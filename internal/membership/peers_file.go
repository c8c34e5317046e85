package membership

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// The first node of a cluster is started with no other node's address. If the same command is run again later, two
// things can go wrong:
//
//   - With no data folder, or an empty one, the node bootstraps a second cluster at the first one's address, unless a
//     member happens to greet it in time.
//   - On a copy of its folder from before the cluster grew, the node is the only voter that it knows, and elects itself.
//
// The data folder cannot prevent either. So while such a node has peers, it keeps a small file in [Config.StateDir]
// that names the cluster and some of its members.

// maxSavedPeers is enough for all voters, without which the other members could not serve.
const maxSavedPeers = 16

// peersFile is the state of that file. It needs no lock: after load, only discovery's goroutine uses saved.
type peersFile struct {
	self *localNode
	// path is "" for a node that keeps no file.
	path  string
	saved savedPeers
	// warning logs that the node waits because of the file.
	warning sync.Once
	// newerPeers has the peers that the file had at the start, if one of them had a vote in a later map than the data
	// folder has. It does not change after load.
	newerPeers []string
	// blocksBootstrap is set while the file keeps the node from bootstrapping a cluster.
	blocksBootstrap atomic.Bool
}

// savedPeers is the content of the file. Later releases read it, so the JSON keys must not change.
type savedPeers struct {
	Cluster uint64   `json:"cluster,string"`
	Peers   []string `json:"peers"`
	// Durable has those of the peers that have data folders, and so can bring the cluster back after they stop.
	Durable []string `json:"durable,omitempty"`
	// VotedVersion is the version of a map in which a peer had a vote, or 0 if none has one.
	VotedVersion uint64 `json:"shared,string,omitempty"`
}

// DefaultStateDir returns the user's folder for [Config.StateDir], or "" if the user has no home.
func DefaultStateDir() string {
	if state := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(state) {
		return filepath.Join(state, "remotedram")
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	return filepath.Join(home, ".local", "state", "remotedram")
}

// load reads the file. It runs after eraManager.load, and before the member is shared.
func (f *peersFile) load() {
	self := f.self
	if self.StateDir == "" {
		return
	}
	// Machines may share a home, and each has its own loopback addresses.
	machine, _ := os.Hostname()
	key := xxh3.HashString(strings.Join([]string{self.Name, self.Address, machine}, "\n"))
	path := filepath.Join(self.StateDir, fmt.Sprintf("peers-%016x.json", key))
	encoded, err := os.ReadFile(path)
	// A first node that is now started with others' addresses keeps its file. No other node needs one.
	if err != nil && self.Expect != 1 {
		return
	}
	f.path = path
	if err == nil {
		err = json.Unmarshal(encoded, &f.saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.saved = savedPeers{}
		self.Logger.Warn("could not read which cluster this node was in", "file", path, "error", err)
	}
	f.saved.Peers = f.saved.Peers[:min(len(f.saved.Peers), maxSavedPeers)]
	// A folder that has seen its cluster shrink has the later map, even if the file was not updated in time.
	if stored := self.recoveredMap.Load(); stored != nil && stored.Cluster == f.saved.Cluster && stored.Version < f.saved.VotedVersion {
		f.newerPeers = f.saved.Peers
	}
}

// waitsForPeers reports whether the file names peers that keep the node from starting on its own.
func (f *peersFile) waitsForPeers() bool { return f.blocksBootstrap.Load() || len(f.newerPeers) > 0 }

// staleFolderReason says what a node waits for whose data folder is older than the file.
func (f *peersFile) staleFolderReason() string {
	return fmt.Sprintf("this node's data folder is from before its cluster grew, so it waits for a leader among %s. "+
		"If those cannot elect one, run `rdram accept-loss --without-quorum`; "+
		"if they are gone for good, you may instead delete %s and restart this node", strings.Join(f.newerPeers, ", "), f.path)
}

// warnOnce logs why the node waits, unless it has logged a reason before.
func (f *peersFile) warnOnce(reason string) { f.warning.Do(func() { f.self.Logger.Warn(reason) }) }

// update makes the file agree with a map. A failure is logged, and the next change of the members tries again.
func (f *peersFile) update(current *clustermap.Map) {
	if f.path == "" {
		return
	}
	next := peersOf(current, f.self.Address)
	if f.saved.equivalent(next) {
		return
	}
	f.saved = next
	if err := f.write(); err != nil {
		f.self.Logger.Warn("could not note this node's cluster; if you restart the node, give it --join", "file", f.path, "error", err)
	}
}

// peersOf returns what the node at address saves of a map. If there are too many peers, the voters are preferred.
func peersOf(current *clustermap.Map, address string) savedPeers {
	saved := savedPeers{Cluster: current.Cluster}
	voters := current.MembersWhere(func(member *clustermap.Member) bool { return member.Address != address && member.Voter })
	others := current.MembersWhere(func(member *clustermap.Member) bool { return member.Address != address && !member.Voter })
	if len(voters) > 0 {
		saved.VotedVersion = current.Version
	}
	peers := slices.Concat(voters, others)
	for _, member := range peers[:min(len(peers), maxSavedPeers)] {
		saved.Peers = append(saved.Peers, member.Address)
		if member.Durable {
			saved.Durable = append(saved.Durable, member.Address)
		}
	}
	slices.Sort(saved.Peers)
	slices.Sort(saved.Durable)
	return saved
}

// equivalent reports whether the file can stay as it is. A later version of the same era is not worth a write.
func (s savedPeers) equivalent(next savedPeers) bool {
	if len(s.Peers)+len(next.Peers) == 0 {
		return true
	}
	before, after := s.VotedVersion, next.VotedVersion
	sameVotes := (before == 0) == (after == 0) && clustermap.EraOf(before) == clustermap.EraOf(after)
	return sameVotes && s.Cluster == next.Cluster && slices.Equal(s.Peers, next.Peers) && slices.Equal(s.Durable, next.Durable)
}

// write replaces the file atomically, or removes it if there are no peers.
func (f *peersFile) write() error {
	if len(f.saved.Peers) == 0 {
		err := os.Remove(f.path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}
	if err := os.MkdirAll(f.self.StateDir, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(f.self.StateDir, "new-")
	if err != nil {
		return err
	}
	err = errors.Join(json.NewEncoder(file).Encode(f.saved), file.Sync(), file.Close())
	if err == nil {
		err = os.Rename(file.Name(), f.path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return nil
}

// probe returns the saved peers that are still in the node's last cluster. The node may bootstrap another only if each
// peer is known not to be in that one: it says so, or it had no data folder and nothing listens at its address. A peer
// with a data folder may only be stopped.
//
// It does not use greeter.greet, which would make this node join whatever cluster it finds.
func (f *peersFile) probe() (members []string, mayBootstrap bool) {
	self, peers := f.self, f.saved.Peers
	if len(peers) == 0 || self.Expect != 1 {
		return nil, true
	}
	responses, errs := make([]*peer.HelloResponse, len(peers)), make([]error, len(peers))
	hello := &peer.HelloRequest{From: self.identity()}
	parallel.Each(len(peers), func(i int) {
		responses[i], errs[i] = call(self.ctx, self, peers[i], helloTimeout, peer.PeerClient.Hello, hello)
	})
	var silent []string
	for i, address := range peers {
		gone := errors.Is(errs[i], syscall.ECONNREFUSED) && !slices.Contains(f.saved.Durable, address)
		if errs[i] != nil && !gone {
			silent = append(silent, address)
		} else if responses[i].GetFrom().GetCluster() == f.saved.Cluster {
			members = append(members, address)
		}
	}
	var reason string
	if len(members) == 0 && len(silent) > 0 {
		reason = fmt.Sprintf("this node was in a cluster with %s, and gets no answer from there; "+
			"it waits rather than start a second cluster. If that one is gone for good, delete %s and restart this node",
			strings.Join(silent, ", "), f.path)
	}
	if reason != "" && !self.stopped() {
		f.warnOnce(reason)
	}
	self.waitReason.Store(reason)
	mayBootstrap = len(members)+len(silent) == 0
	f.blocksBootstrap.Store(!mayBootstrap)
	return members, mayBootstrap
}
