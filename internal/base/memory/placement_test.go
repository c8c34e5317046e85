package memory

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// madeUpHost has two sockets, 0 and 1. Node 2 is memory without CPUs, near socket 1. Node 4 is CPUs without memory, near socket 0.
func madeUpHost(allowedMemory string) fstest.MapFS {
	root := fstest.MapFS{"proc/self/status": {Data: []byte("Name:\trdram\nMems_allowed_list:\t" + allowedMemory + "\n")}}
	for name, text := range map[string]string{
		"online": "0-2,4", "has_memory": "0-2",
		"node0/cpulist": "0-1,8-9", "node0/distance": "10 21 40 12",
		"node1/cpulist": "2-3,10-11", "node1/distance": "21 10 30 21",
		"node2/cpulist": "", "node2/distance": "40 30 10 40",
		"node4/cpulist": "4-5", "node4/distance": "12 21 40 10",
	} {
		root[nodeFolder+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return root
}

// piecesOf lists a share's pieces.
func piecesOf(s share) (pieces []int) {
	for i := range s.count {
		pieces = append(pieces, s.first+i*s.step)
	}
	return pieces
}

func TestPiecesGoToTheCPUsNearTheirPages(t *testing.T) {
	const all = "0-11"
	// want has, for each team, its NUMA node, its CPUs and its pieces.
	for name, c := range map[string]struct{ policy, cpus, memory, want string }{
		"default":                      {"", all, "0-2", "0 [0 1 8 9 4 5] [0 1 2]; 1 [2 3 10 11] [3 4]"},
		"default on one socket":        {"", "2-3", "0-2", "1 [2 3] [0 1 2 3 4]"},
		"default on uneven CPUs":       {"", "0,2-3,10-11", "0-2", "0 [0] [0]; 1 [2 3 10 11] [1 2 3 4]"},
		"default with limited memory":  {"", "0-3", "1-2", "1 [0 1 2 3] [0 1 2 3 4]"},
		"bind":                         {"bind:0", all, "0-2", "0 [0 1 8 9] [0 1 2 3 4]"},
		"bind to both sockets":         {"bind:0-1", all, "0-2", "0 [0 1 8 9] [0 1]; 1 [2 3 10 11] [2 3 4]"},
		"bind without CPUs":            {"bind:2", all, "0-2", "2 [2 3 10 11] [0 1 2 3 4]"},
		"bind with and without CPUs":   {"bind:0,2", all, "0-2", "0 [0 1 8 9] [0 1 2 3 4]"},
		"bind to forbidden CPUs":       {"bind:0", "2-5", "0-2", "0 [4 5] [0 1 2 3 4]"},
		"bind to forbidden memory":     {"bind:0", all, "1-2", "apply NUMA policy bind:0: this process's cpuset allows memory on none of those nodes"},
		"interleave":                   {"interleave:0-2", all, "0-2", "0 [0 1 8 9] [0 3]; 1 [2 3 10 11] [1 4]; 2 [2 3 10 11] [2]"},
		"interleave from one CPU":      {"interleave:0-1", "3", "0-2", "0 [3] [0 2 4]; 1 [3] [1 3]"},
		"interleave on limited memory": {"interleave:0-2", all, "0,2", "0 [0 1 8 9] [0 2 4]; 2 [2 3 10 11] [1 3]"},
	} {
		policy, err := ParseNUMA(c.policy)
		if err != nil {
			t.Fatal(err)
		}
		cpus, _ := parseList(c.cpus, maxCPUs)
		p, err := place(readTopology(madeUpHost(c.memory), func(cpu int) bool { return slices.Contains(cpus, cpu) }), policy)
		var got []string
		if err != nil {
			got = append(got, err.Error())
		}
		for _, s := range p.divide(5) {
			got = append(got, fmt.Sprint(s.node, s.cpus, piecesOf(s)))
		}
		if got := strings.Join(got, "; "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestEveryPieceGoesToOneTeam(t *testing.T) {
	teams := []team{{0, []int{0}}, {1, []int{1, 2, 3, 4, 5}}, {2, []int{6, 7}}}
	for _, interleave := range []bool{false, true} {
		for count := range 30 {
			var got, want []int
			for _, s := range (Placement{teams: teams, interleave: interleave}).divide(count) {
				got = append(got, piecesOf(s)...)
			}
			for piece := range count {
				want = append(want, piece)
			}
			slices.Sort(got)
			if !slices.Equal(got, want) {
				t.Errorf("with interleave=%v, %d pieces became %v", interleave, count, got)
			}
		}
	}
}

func TestAHostThatHidesItsNUMANodesUsesAllCPUsUnbound(t *testing.T) {
	p, err := place(readTopology(fstest.MapFS{}, func(int) bool { return true }), NUMAPolicy{})
	if err != nil || p.bind || len(p.teams) != 1 || len(p.teams[0].cpus) != runtime.NumCPU() {
		t.Errorf("got %+v, %v", p, err)
	}
}

func TestAHostThatHidesItsCPUsLeavesAPolicyToTheKernel(t *testing.T) {
	root := fstest.MapFS{nodeFolder + "has_memory": {Data: []byte("0-1\n")}}
	p, err := place(readTopology(root, func(int) bool { return true }), NUMAPolicy{Nodes: []int{1}})
	if err != nil || p.bind || len(p.teams) != 1 {
		t.Errorf("got %+v, %v", p, err)
	}
}
