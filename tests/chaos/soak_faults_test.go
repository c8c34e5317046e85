package chaos

import (
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
)

// soakFault is a fault, and the hosts that it may strike. Like those of [faults], it leaves its node running.
type soakFault struct {
	name   string
	hosts  []int
	inject func(*soak, int)
}

var anyHost, restartableHosts = []int{0, 1, 2}, []int{1, 2}

// chaosFault returns one of [faults].
func chaosFault(name string, hosts []int) soakFault {
	return soakFault{name, hosts, func(s *soak, host int) { faults[name](s.chaos, host) }}
}

// soakFaults has a row for each fault of a round. The faults within a row take turns from round to round.
var soakFaults = [][]soakFault{
	{chaosFault("kill", restartableHosts), {"wipe", restartableHosts, (*soak).wipe}, {"roll back", restartableHosts, (*soak).rollBack}},
	{chaosFault("stop", restartableHosts), {"stop and flip bits", restartableHosts, (*soak).damageStopped}},
	{{"hang a disk", anyHost, (*soak).hangDisk}, {"fill a disk", []int{0}, (*soak).fillDisk}},
	{chaosFault("freeze", anyHost)},
	{chaosFault("isolate", anyHost)},
	{chaosFault("cut one way", anyHost)},
	{chaosFault("drain", anyHost)},
}

// diskRows is how many rows at the start of soakFaults have faults of disks.
const diskRows = 3

// injectFaults injects a round's faults in a seeded order. Successive rounds must have successive turns.
//
// Two replicas survive only one failure at a time, and a running node may take half a minute to find damage. So bits flip in a running
// node last, and the next round's faults wait for the repair.
func (s *soak) injectFaults(turn uint64) {
	testutil.Await(s.T, "a running node to repair its damage", s.damage.Gone)
	// Other tests have the later rows' faults too, so a single round saves time by taking only one of those.
	sampled := diskRows + s.random.IntN(len(soakFaults)-diskRows)
	for _, i := range s.random.Perm(len(soakFaults)) {
		if !s.steady && i >= diskRows && i != sampled {
			continue
		}
		// The second term changes which faults of different rows meet in a round.
		s.injectOne(soakFaults[i][(turn+turn/6*uint64(i))%uint64(len(soakFaults[i]))])
	}
	if s.steady {
		s.deposeNodeZero()
	}
	s.injectOne(soakFault{"flip bits", anyHost, (*soak).damageRunning})
}

func (s *soak) injectOne(fault soakFault) {
	host := fault.hosts[s.random.IntN(len(fault.hosts))]
	s.sleep(time.Second/2, 3*time.Second/2)
	s.Logf("%s on host %d", fault.name, host)
	fault.inject(s, host)
	s.injected[fault.name]++
}

// deposeNodeZero has another node lead, since the leader has more goroutines, connections and buffers than a follower.
// The freeze ends sessions, so it must come before the round's checks, which open them all again.
func (s *soak) deposeNodeZero() {
	leads := func(node nodeStatus) bool { return node.Leader && node.Address == s.address(0) }
	testutil.Await(s.T, "another leader than node 0", func() bool {
		if !slices.ContainsFunc(s.awaitSettled(), leads) {
			return true
		}
		faults["freeze"](s.chaos, 0)
		return false
	})
}

// runningFolder returns the data folder of a running node, which may be on a file system of its own.
func (s *soak) runningFolder(host int) string {
	return disks.PathIn(s.nodes[host].PID(), s.folder(host))
}

func (s *soak) wipe(host int) {
	s.awaitHealthy()
	s.nodes[host].Kill()
	must(s.T, os.RemoveAll(s.folder(host)))
	s.sleep(0, failover)
	s.start(host)
}

// rollBack restarts a node on a copy of its folder that lacks the last seconds' writes.
func (s *soak) rollBack(host int) {
	s.nodes[host].Freeze()
	restore := disks.Snapshot(s.T, s.folder(host))
	s.nodes[host].Resume()
	s.sleep(time.Second, 2*time.Second)
	s.awaitHealthy()
	s.nodes[host].Kill()
	restore()
	s.start(host)
}

// damageStopped, like the other faults of values' files, first waits until a node that was drained or wiped has its values back.
func (s *soak) damageStopped(host int) {
	s.awaitSettled()
	s.nodes[host].Signal(syscall.SIGTERM)
	must(s.T, s.nodes[host].Wait())
	damage := disks.DamageValues(s.T, s.folder(host))
	s.start(host)
	testutil.Await(s.T, "a restarted node to repair its damage", damage.Gone)
}

func (s *soak) damageRunning(host int) {
	s.awaitSettled()
	s.damage = disks.DamageValues(s.T, s.runningFolder(host))
}

// hangDisk lasts until the cluster has noticed the hang, and for a failover after that.
func (s *soak) hangDisk(host int) {
	s.awaitSettled()
	release := disks.HangValues(s.T, s.runningFolder(host))
	defer release()
	testutil.Await(s.T, "the status to show the hung disk", func() bool {
		time.Sleep(400 * time.Millisecond)
		return s.command("status").Run() != nil
	})
	s.sleep(failover/2, failover)
}

func (s *soak) fillDisk(host int) {
	s.awaitHealthy()
	free := disks.Fill(s.T, s.nodes[host].PID(), s.folders)
	defer free()
	s.sleep(failover, 2*failover)
}
