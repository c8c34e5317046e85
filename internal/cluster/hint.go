package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/parallel"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// The first node of a cluster is started with no other's address. Without a data folder, the same command
// would later found a second cluster at the first one's address, unless a member happened to greet it in
// time. So while it has company, such a node keeps a small file that names the cluster and some members.

// hint is the state of that file. But for holdsBack, it is for [Member.seek] alone.
type hint struct {
	// path is "" for a node that keeps none.
	path    string
	content hintContent
	// holdsBack is set while the file keeps the node from founding a cluster.
	holdsBack atomic.Bool
	// warned is set once the log says that the node waits for silent peers.
	warned bool
}

type hintContent struct {
	Cluster uint64   `json:"cluster,string"`
	Peers   []string `json:"peers"`
}

// maxHinted is enough for all voters, without which the other members could not serve.
const maxHinted = 16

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

// readHint runs before the member is shared.
func (m *Member) readHint() {
	c, h := &m.config, &m.hint
	if c.StateDir == "" || c.Expect != 1 || c.Store.Durable() {
		return
	}
	// Machines may share a home, and each has its own loopback addresses.
	machine, _ := os.Hostname()
	key := xxh3.HashString(strings.Join([]string{c.Name, c.Address, machine}, "\n"))
	h.path = filepath.Join(c.StateDir, fmt.Sprintf("peers-%016x.json", key))
	encoded, err := os.ReadFile(h.path)
	if err == nil {
		err = json.Unmarshal(encoded, &h.content)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		h.content = hintContent{}
		c.Logger.Warn("could not read which cluster this node was in", "file", h.path, "error", err)
	}
	h.content.Peers = h.content.Peers[:min(len(h.content.Peers), maxHinted)]
}

// writeHint makes the file agree with a map. A failure is logged, and tried again when the members change.
func (m *Member) writeHint(current *partition.Map) {
	h := &m.hint
	if h.path == "" {
		return
	}
	var voters, others []string
	for _, member := range current.Members {
		switch {
		case member.Address == m.config.Address:
		case member.Voter:
			voters = append(voters, member.Address)
		default:
			others = append(others, member.Address)
		}
	}
	peers := slices.Concat(voters, others)
	peers = peers[:min(len(peers), maxHinted)]
	slices.Sort(peers)
	if slices.Equal(peers, h.content.Peers) && (len(peers) == 0 || h.content.Cluster == current.Cluster) {
		return
	}
	h.content = hintContent{Cluster: current.Cluster, Peers: peers}
	if err := h.save(); err != nil {
		m.config.Logger.Warn("could not note this node's cluster; if you restart the node, give it --join", "file", h.path, "error", err)
	}
}

// save replaces the file in one step, or removes it if there are no peers.
func (h *hint) save() error {
	if len(h.content.Peers) == 0 {
		err := os.Remove(h.path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}
	if err := os.MkdirAll(filepath.Dir(h.path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(h.path), "new-")
	if err != nil {
		return err
	}
	err = errors.Join(json.NewEncoder(file).Encode(h.content), file.Sync(), file.Close())
	if err == nil {
		err = os.Rename(file.Name(), h.path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return nil
}

// followHint returns the hinted peers that are still in the node's last cluster. The node may
// found another only if each of them refuses the connection, or answers and is not in that cluster.
func (m *Member) followHint() (members []string, mayFound bool) {
	h := &m.hint
	peers := h.content.Peers
	if len(peers) == 0 {
		return nil, true
	}
	clusters, known := make([]uint64, len(peers)), make([]bool, len(peers))
	parallel.Each(len(peers), func(i int) { clusters[i], known[i] = m.clusterAt(peers[i]) })
	var silent []string
	for i, address := range peers {
		if !known[i] {
			silent = append(silent, address)
		} else if clusters[i] == h.content.Cluster {
			members = append(members, address)
		}
	}
	var obstacle string
	if len(members) == 0 && len(silent) > 0 {
		obstacle = fmt.Sprintf("this node was in a cluster with %s, and gets no answer from there; it waits rather than start a second cluster. "+
			"If that one is gone for good, delete %s and restart this node", strings.Join(silent, ", "), h.path)
	}
	if obstacle != "" && !h.warned && m.alive.Err() == nil {
		h.warned = true
		m.config.Logger.Warn(obstacle)
	}
	m.restoration.obstacle.Store(&obstacle)
	mayFound = len(members)+len(silent) == 0
	h.holdsBack.Store(!mayFound)
	return members, mayFound
}

// clusterAt returns the cluster of the node at an address, which is 0 if it has none or if nothing listens there.
// Unlike [Member.greet], it does not make this node join whatever it finds.
func (m *Member) clusterAt(address string) (cluster uint64, known bool) {
	ctx, cancel := context.WithTimeout(m.alive, time.Second)
	defer cancel()
	response, err := call(ctx, &m.calls, address, peer.PeerClient.Hello, &peer.HelloRequest{From: m.identity()})
	if err == nil {
		return response.GetFrom().GetCluster(), true
	}
	return 0, errors.Is(err, syscall.ECONNREFUSED)
}
