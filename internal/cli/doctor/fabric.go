package doctor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/version"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// KeyPrefix starts every key that [Fabric.Check] writes.
const KeyPrefix = "rdram-doctor/"

const (
	// fabricTimeout and cleanupTimeout together keep the test within a minute.
	fabricTimeout, cleanupTimeout = 50 * time.Second, 5 * time.Second
	// keyLife removes the keys of a test that was killed.
	keyLife = 5 * time.Minute
	// largeCallers is how many large transfers run at once, each on a key of its own.
	largeCallers = 4
	// A large value has between these sizes. With its copies under way, the test takes at most half of a node's room.
	minLarge, maxLarge = 256 << 10, 16 << 20
)

// Fabric is a test of the network between this host and one node.
type Fabric struct {
	Address string
	// Devices and Options are the user's choice of path.
	Devices []string
	Options []client.Option
	// Victim returns a command that connects as the job says, and calls [VictimJob.Run].
	Victim func(context.Context, VictimJob) *exec.Cmd
}

// fabricRun is the state of one test. fabric_speed.go and fabric_faults.go have its steps.
type fabricRun struct {
	Fabric
	findings
	client *client.Client
	// status is the node's, from before the test.
	status *proto.NodeStatus
	// keys all start with prefix, and have the node as their primary.
	prefix string
	keys   []string
	// replicas is the cluster's, and large is the size of a large value.
	replicas, large int
}

// Check runs gets, puts and faults, for under a minute. Its findings include what a bug report needs.
func (config Fabric) Check(ctx context.Context) []Finding {
	ctx, cancel := context.WithTimeout(ctx, fabricTimeout)
	defer cancel()
	r := &fabricRun{Fabric: config, prefix: KeyPrefix + rand.Text()[:8] + "/"}
	r.check = "fabric"
	r.describeHost()
	if err := r.prepare(ctx); err != nil {
		r.add(Failure, fixFor(err, "run `rdram doctor` without --fabric on both hosts"), "cannot test %s: %v", r.Address, err)
		return r.all
	}
	defer r.client.Close()
	for _, step := range []struct {
		name string
		run  func(context.Context) error
	}{{"small", r.measureSmall}, {"large", r.measureLarge}, {"cancel", r.cancelPuts}, {"kill", r.killClient}} {
		r.check = step.name
		if err := step.run(ctx); err != nil {
			r.add(Failure, fixFor(err, "report this as a bug, with this output and the node's log"), "%v", err)
			break
		}
	}
	r.removeKeys(ctx)
	return r.all
}

func fixFor(err error, otherwise string) string {
	switch {
	case errors.Is(err, kvstore.ErrDenied):
		return "use a read-write token for all keys"
	case errors.Is(err, kvstore.ErrFull):
		return "make room, or start a small node on that host with `rdram serve --memory 1GiB` and another port, and test that"
	default:
		return otherwise
	}
}

// describeHost reports the versions and settings that decide how UCX behaves.
func (r *fabricRun) describeHost() {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // The report can do without it.
	r.ok("this host has remotedram %s, Linux %s on %s, and %d CPUs", version.String(), strings.TrimSpace(string(kernel)), runtime.GOARCH, runtime.NumCPU())
	settings := slices.DeleteFunc(os.Environ(), func(entry string) bool { return !strings.HasPrefix(entry, "UCX_") })
	if len(settings) > 0 {
		r.ok("its settings are %s", strings.Join(settings, " "))
	}
}

// prepare examines the node, chooses keys, and connects. After an error there is no client.
func (r *fabricRun) prepare(ctx context.Context) error {
	m, id, err := control.FetchMap(ctx, r.Address)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Primary() == id }) {
		return errors.New("it is not the primary of any partition yet")
	}
	r.keys, r.replicas = keysOn(m, id, r.prefix), m.Replicas
	r.status, err = statusAlone(ctx, r.Address)
	if err != nil {
		return err
	}
	r.ok("%s has remotedram %s; replicas: %d", r.Address, r.status.GetVersion(), r.replicas)
	if m.Member(id).Host == host.ID() {
		r.add(Warning, "run this on another host than the node's", "%s is on this host, so no link is crossed", r.Address)
	}
	r.large, err = largeSize(ctx, m, r.keys)
	if err != nil {
		return err
	}
	return r.connect(ctx)
}

// largeSize returns the size of a large value for which every replica of the keys has room, so that the test evicts nothing.
func largeSize(ctx context.Context, m *clustermap.Map, keys []string) (int, error) {
	isReplica := func(member *clustermap.Member) bool {
		return !member.Down && slices.ContainsFunc(keys, func(key string) bool { return m.Partitions[m.PartitionOf(key)].Has(member.ID) })
	}
	large := uint64(maxLarge)
	for _, member := range m.MembersWhere(isReplica) {
		status, err := statusAlone(ctx, member.Address)
		if err != nil {
			return 0, err
		}
		large = min(large, roomOf(status)/(4*largeCallers)/minLarge*minLarge)
		if large == 0 {
			return 0, fmt.Errorf("%w: %s has room for only %s", kvstore.ErrFull, status.GetAddress(), size(roomOf(status)))
		}
	}
	return int(large), nil
}

// roomOf returns how much a node can take without evicting. One with a data folder frees its memory by spilling.
func roomOf(node *proto.NodeStatus) uint64 {
	pool, disk := node.GetPool(), node.GetDisk()
	if disk == nil {
		return pool.GetCapacityBytes() - pool.GetUsedBytes()
	}
	return min(pool.GetCapacityBytes(), disk.GetLimitBytes()-min(disk.GetUsedBytes(), disk.GetLimitBytes()))
}

// keysOn returns largeCallers keys that have this node as their primary. It must be that of some partition.
func keysOn(m *clustermap.Map, node clustermap.NodeID, prefix string) (keys []string) {
	for i := 0; len(keys) < largeCallers; i++ {
		if key := fmt.Sprint(prefix, i); m.Partitions[m.PartitionOf(key)].Primary() == node {
			keys = append(keys, key)
		}
	}
	return keys
}

// connect takes the path that a client on another host would take, and reports it.
func (r *fabricRun) connect(ctx context.Context) (err error) {
	ports, _ := ucx.SelectDevices(r.Devices) // Dial reports this error.
	options := append(slices.Clone(r.Options), client.WithHostMemory())
	r.client, err = client.Dial(ctx, r.Address, options...)
	if err == nil && r.client.Path().Name == "shm" {
		_ = r.client.Close()
		transport := "tcp"
		if len(ports) > 0 && len(r.status.GetRdmaDevices()) > 0 {
			transport = "ucx"
		}
		r.client, err = client.Dial(ctx, r.Address, append(options, client.WithTransport(transport))...)
	}
	if err != nil {
		return err
	}
	r.check = "path"
	r.path(r.client.Path(), r.status, len(ports) > 0)
	r.nics(r.client, r.status)
	return nil
}

func (r *fabricRun) removeKeys(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	for _, key := range r.keys {
		_ = r.client.Delete(ctx, key) // A key that stays has a TTL.
	}
}
