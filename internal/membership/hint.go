package membership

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

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// The first node of a cluster is started with no other's address. With no data folder or an empty one, the same
// command would later found a second cluster at the first one's address, unless a member happened to greet it in
// time. On a copy of its folder from before the cluster grew, the node would elect itself. So while it has
// company, such a node keeps a small file, outside its folder, that names the cluster and some members.

// hint is the state of that file. Once it is read, content and warned are for [Member.seek] alone.
type hint struct {
	// path is "" for a node that keeps none.
	path    string
	content hintContent
	// holdsBack is set while the file keeps the node from founding a cluster.
	holdsBack atomic.Bool
	// warned is set once the log says that the node waits for silent peers.
	warned bool
	// outgrownBy has the peers at the start, if they had a vote in a later map than the data folder has.
	outgrownBy []string
}

type hintContent struct {
	Cluster uint64   `json:"cluster,string"`
	Peers   []string `json:"peers"`
	// Durable has those of the peers that have data folders, and so can bring the cluster back after they stop.
	Durable []string `json:"durable,omitempty"`
	// Shared is the version of a map in which a peer had a vote, or 0 if none has one.
	Shared uint64 `json:"shared,string,omitempty"`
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

// readHint runs after [Member.recall], before the member is shared.
func (m *Member) readHint() {
	c, h := &m.config, &m.hint
	if c.StateDir == "" {
		return
	}
	// Machines may share a home, and each has its own loopback addresses.
	machine, _ := os.Hostname()
	key := xxh3.HashString(strings.Join([]string{c.Name, c.Address, machine}, "\n"))
	h.path = filepath.Join(c.StateDir, fmt.Sprintf("peers-%016x.json", key))
	encoded, err := os.ReadFile(h.path)
	// A first node that is now started with others' addresses keeps its file. No other node needs one.
	if err != nil && c.Expect != 1 {
		h.path = ""
		return
	}
	if err == nil {
		err = json.Unmarshal(encoded, &h.content)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		h.content = hintContent{}
		c.Logger.Warn("could not read which cluster this node was in", "file", h.path, "error", err)
	}
	h.content.Peers = h.content.Peers[:min(len(h.content.Peers), maxHinted)]
	// A folder that has seen its cluster shrink has the later map, even if the file was not updated in time.
	if stored := m.restoration.recalled.Load(); stored != nil && stored.Cluster == h.content.Cluster && stored.Version < h.content.Shared {
		h.outgrownBy = h.content.Peers
	}
}

// isOutgrown reports whether the data folder would have this node start the cluster alone, which has other voters by now.
func (m *Member) isOutgrown() bool {
	if g := m.group.Load(); g != nil {
		return g.ElectionDeferred()
	}
	return m.eras.resumed == nil && len(m.hint.outgrownBy) > 0
}

// outgrownObstacle says what such a node waits for.
func (h *hint) outgrownObstacle() string {
	return fmt.Sprintf("this node's data folder is from before its cluster grew, so it waits for a leader among %s. "+
		"If those cannot elect one, run `rdram accept-loss --without-quorum`; if they are gone for good, you may instead delete %s and restart this node",
		strings.Join(h.outgrownBy, ", "), h.path)
}

// writeHint makes the file agree with a map. A failure is logged, and tried again when the members change.
func (m *Member) writeHint(current *clustermap.Map) {
	h := &m.hint
	if h.path == "" {
		return
	}
	next := hintOf(current, m.config.Address)
	if h.content.covers(next) {
		return
	}
	h.content = next
	if err := h.save(); err != nil {
		m.config.Logger.Warn("could not note this node's cluster; if you restart the node, give it --join", "file", h.path, "error", err)
	}
}

// hintOf returns what the node at an address notes of a map.
func hintOf(current *clustermap.Map, address string) hintContent {
	var voters, others []clustermap.Member
	for _, member := range current.Members {
		switch {
		case member.Address == address:
		case member.Voter:
			voters = append(voters, member)
		default:
			others = append(others, member)
		}
	}
	content := hintContent{Cluster: current.Cluster}
	if len(voters) > 0 {
		content.Shared = current.Version
	}
	peers := slices.Concat(voters, others)
	for _, member := range peers[:min(len(peers), maxHinted)] {
		content.Peers = append(content.Peers, member.Address)
		if member.Durable {
			content.Durable = append(content.Durable, member.Address)
		}
	}
	slices.Sort(content.Peers)
	slices.Sort(content.Durable)
	return content
}

// covers reports whether the file can stay as it is. A later version of the same era is not worth a write.
func (c hintContent) covers(next hintContent) bool {
	if len(c.Peers)+len(next.Peers) == 0 {
		return true
	}
	before, after := clustermap.Map{Version: c.Shared}, clustermap.Map{Version: next.Shared}
	sameVotes := (c.Shared == 0) == (next.Shared == 0) && before.Era() == after.Era()
	return sameVotes && c.Cluster == next.Cluster && slices.Equal(c.Peers, next.Peers) && slices.Equal(c.Durable, next.Durable)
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

// followHint returns the hinted peers that are still in the node's last cluster. The node may found another
// only if each of them answers and is not in that cluster, or had no data folder and refuses the connection.
func (m *Member) followHint() (members []string, mayFound bool) {
	h := &m.hint
	peers := h.content.Peers
	if len(peers) == 0 || m.config.Expect != 1 {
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

// clusterAt returns the cluster of the node at an address, which is 0 if it has none. If nothing listens there,
// a node without a data folder is gone and has none, while one with a folder may only be stopped.
// Unlike [Member.greet], it does not make this node join whatever it finds.
func (m *Member) clusterAt(address string) (cluster uint64, known bool) {
	ctx, cancel := context.WithTimeout(m.alive, time.Second)
	defer cancel()
	response, err := call(ctx, &m.calls, address, peer.PeerClient.Hello, &peer.HelloRequest{From: m.Identity()})
	if err == nil {
		return response.GetFrom().GetCluster(), true
	}
	return 0, errors.Is(err, syscall.ECONNREFUSED) && !slices.Contains(m.hint.content.Durable, address)
}
