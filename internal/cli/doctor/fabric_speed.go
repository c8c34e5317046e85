package doctor

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	smallSize            = 100
	smallTime, largeTime = time.Second, 2 * time.Second
	// slowShare is the share of the link's rate below which large transfers get a warning.
	slowShare = 0.5
)

// onNode is a [load.Store] for single operations that puts the set's values under the test's keys, so that all go to one node.
type onNode struct{ *fabricRun }

func (s onNode) Put(ctx context.Context, call *load.Call) error {
	_, err := s.client.Put(ctx, s.keys[call.Numbers[0]], call.Values[0], kvstore.TTL(keyLife))
	return err
}

func (s onNode) Get(ctx context.Context, call *load.Call) error {
	n, _, err := s.client.GetInto(ctx, s.keys[call.Numbers[0]], call.Values[0])
	call.Values[0] = call.Values[0][:n]
	return err
}

// measure runs gets and then puts of values of one size, and passes each result to report. It checks every byte afterwards.
func (r *fabricRun) measure(ctx context.Context, size, callerCount int, length time.Duration, report func(op string, result load.Result)) error {
	// A buffer has room for one value, so the set makes no batches.
	buffer, err := r.client.Alloc(size * callerCount)
	if err != nil {
		return err
	}
	defer buffer.Free()
	var callers []load.Caller
	for i := range callerCount {
		callers = append(callers, load.Caller{Store: onNode{r}, Buffer: buffer.Bytes()[i*size:][:size]})
	}
	set := load.NewSet(r.prefix, len(r.keys), size)
	if err := set.Fill(ctx, callers[0]); err != nil {
		return err
	}
	for _, op := range []string{load.Get, load.Put} {
		result, err := set.Measure(ctx, callers, load.Workload{Op: op, Batch: 1, Duration: length})
		if err != nil {
			return fmt.Errorf("%s: %w", op, err)
		}
		report(op, result)
	}
	return set.Verify(ctx, callers[0])
}

func (r *fabricRun) measureSmall(ctx context.Context) error {
	return r.measure(ctx, smallSize, 1, smallTime, func(op string, result load.Result) {
		const precision = 100 * time.Nanosecond
		r.ok("a %s of %d B takes %v, and %v at the 99th percentile", op, smallSize, result.P50.Round(precision), result.P99.Round(precision))
	})
}

func (r *fabricRun) measureLarge(ctx context.Context) error {
	link, before := r.linkRate(), r.client.NICs()
	err := r.measure(ctx, r.large, largeCallers, largeTime, func(op string, result load.Result) {
		r.compareWithLink(op, r.large, 8*result.Rate*float64(r.large), link, r.whyNotAtLinkRate(op))
	})
	if err == nil && r.client.Path().OneSided {
		r.shares(before, r.client.NICs())
	}
	return err
}

// whyNotAtLinkRate returns what else than the link limits an operation, or "".
func (r *fabricRun) whyNotAtLinkRate(op string) string {
	switch {
	case op == load.Put && r.replicas > 1:
		return "with replication"
	case op == load.Put && r.status.GetDisk() != nil:
		return "with a data folder"
	case r.large < maxLarge/4:
		return "with little room on the node"
	default:
		return ""
	}
}

// compareWithLink reports a rate beside the link's, which is 0 if it is not known. Both are in bits a second. A rate that has
// another limit is not held against the link.
func (f *findings) compareWithLink(op string, valueSize int, rate, link float64, otherLimit string) {
	const fix = "compare with `ucx_perftest -t ucp_get` or `iperf3`; look at the PCIe width, the MTU, NUMA, and other traffic"
	bits := func(rate float64) string { return humanize.SIWithDigits(rate, 1, "b/s") }
	text := fmt.Sprintf("%ss of %s run at %s", op, size(uint64(valueSize)), bits(rate))
	if otherLimit != "" {
		text += " " + otherLimit
	}
	if link == 0 {
		f.ok("%s; the link reports no rate", text)
		return
	}
	text += fmt.Sprintf(", %.0f%% of the link's %s", 100*rate/link, bits(link))
	if rate < slowShare*link && otherLimit == "" {
		f.add(Warning, fix, "%s", text)
	} else {
		f.ok("%s", text)
	}
}

// linkRate returns the bits a second that the path could carry, or 0 if that is not known. For RDMA it is the sum over the
// ports of the slower host. For TCP it is the speed of this host's interface.
func (r *fabricRun) linkRate() float64 {
	if !r.client.Path().OneSided {
		return interfaceRate(r.Address)
	}
	var here, there uint64
	for _, nic := range r.client.NICs() {
		here += nic.BitsPerSecond
	}
	for _, nic := range r.status.GetNics() {
		there += nic.GetBitsPerSecond()
	}
	return float64(min(here, there))
}

// interfaceRate returns the bits a second of the network interface that leads to address, or 0 if that is not known.
func interfaceRate(address string) float64 {
	// Connecting a UDP socket sends nothing. It only chooses the route.
	socket, err := net.Dial("udp", address)
	if err != nil {
		return 0
	}
	defer socket.Close()
	name, err := host.InterfaceOf(socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr())
	if err != nil {
		return 0
	}
	text, _ := os.ReadFile("/sys/class/net/" + name + "/speed") // Virtual interfaces have none, or have -1.
	megabits, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(float64(megabits), 0) * 1e6
}

// shares reports what part of the bytes each of this host's ports has carried between two calls of [client.Client.NICs].
func (f *findings) shares(before, after []client.NIC) {
	const fix = "check that port's rate, cable and error counters"
	moved := map[string]uint64{}
	for _, nic := range before {
		moved[nic.Name] -= nic.MovedBytes
	}
	var total uint64
	for _, nic := range after {
		moved[nic.Name] += nic.MovedBytes
		total += moved[nic.Name]
	}
	for _, nic := range after {
		share := float64(moved[nic.Name]) / float64(max(total, 1))
		text := fmt.Sprintf("%.0f%% went over %v", 100*share, nic)
		if nic.Failures > 0 || share < slowShare/float64(len(after)) {
			f.add(Warning, fix, "%s", text)
		} else {
			f.ok("%s", text)
		}
	}
}
