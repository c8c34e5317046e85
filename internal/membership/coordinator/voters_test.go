package coordinator

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// election returns a leader's view of members 1, 2 and so on, each described by words. None has a partition.
// A durable one has the folder 100 + its number.
func election(members ...string) (c *Coordinator, m *clustermap.Map, voters []clustermap.NodeID) {
	c, m = New(0, nil), &clustermap.Map{Lease: time.Second}
	for i, words := range members {
		is := func(word string) bool { return slices.Contains(strings.Fields(words), word) }
		member := clustermap.Member{
			ID: clustermap.NodeID(i + 1), Address: fmt.Sprint(i + 1),
			Voter: is("voter"), Durable: is("durable"), Down: is("down"), Leaving: is("leaving"), Draining: is("leaving"),
		}
		if member.Durable {
			member.Folder = 100 + uint64(member.ID)
		}
		if member.Voter {
			voters = append(voters, member.VoterID())
		}
		if !member.Down && !is("silent") {
			c.heardAt[member.ID], c.inEra[member.ID] = 0, true
		}
		m.Members = append(m.Members, member)
	}
	return c, m, voters
}

func settleVoters(c *Coordinator, m *clustermap.Map, voters []clustermap.NodeID) []clustermap.NodeID {
	for range 10 {
		add, remove := c.NextVoters(m, voters)
		voters = slices.DeleteFunc(append(voters, add), func(id clustermap.NodeID) bool { return id == remove || id == 0 })
	}
	return voters
}

func TestWhoKeepsAVote(t *testing.T) {
	const durable, plain = "durable voter", "voter"
	for name, test := range map[string]struct {
		members []string
		want    []clustermap.NodeID
	}{
		"a folder of three that stops":        {[]string{durable, durable, durable + " leaving"}, []clustermap.NodeID{101, 102, 103}},
		"a folder that is down, as one stops": {[]string{durable, durable + " leaving", durable + " down"}, []clustermap.NodeID{101, 102, 103}},
		"not a folder that can be replaced":   {[]string{durable, durable, durable + " down", "durable"}, []clustermap.NodeID{101, 102, 104}},
		"not a folder of four":                {[]string{durable, durable, durable, durable + " leaving"}, []clustermap.NodeID{101, 102, 103}},
		"not a folder of two":                 {[]string{durable, durable + " leaving"}, []clustermap.NodeID{101}},
		"not a node without a folder":         {[]string{plain, plain, plain + " leaving"}, []clustermap.NodeID{1, 2}},
		"nor two of them":                     {[]string{plain, plain + " leaving", plain + " down"}, []clustermap.NodeID{1}},
		"one that the majority needs":         {[]string{plain, plain + " leaving", durable + " down"}, []clustermap.NodeID{1, 2, 103}},
		"one beside a voter that may be dead": {[]string{plain, plain + " leaving", plain + " silent"}, []clustermap.NodeID{1, 2, 3}},
	} {
		if got := settleVoters(election(test.members...)); !slices.Equal(got, test.want) {
			t.Errorf("%s: the voters are %d, want %d", name, got, test.want)
		}
	}
}

func TestANodeThatStopsWaitsOnlyForAChangeThatWillCome(t *testing.T) {
	for _, test := range []struct {
		members []string
		keeps   bool
	}{
		{[]string{"durable voter leaving", "voter", "voter"}, true},
		{[]string{"voter leaving", "voter", "durable voter down"}, true},
		{[]string{"durable voter leaving", "voter", "voter", ""}, false},
		{[]string{"voter leaving", "voter", "voter"}, false},
		{[]string{"voter leaving", "voter", "voter down"}, false},
		{[]string{"durable voter", "voter", "voter"}, false},
	} {
		_, m, _ := election(test.members...)
		if got := KeepsVote(m, 1); got != test.keeps {
			t.Errorf("among %q, the first keeps its vote: %v", test.members, got)
		}
	}
}

func TestAnOperatorCanRemoveAFolderOfThree(t *testing.T) {
	c, m, voters := election("durable voter leaving", "durable voter", "durable voter")
	for stopping, want := range map[bool]clustermap.NodeID{true: 0, false: 101} {
		reports := []*peer.Report{{From: &peer.Identity{Incarnation: 1}, Leaving: stopping}}
		if got := c.RemovedVoter(m, voters, reports); got != want {
			t.Errorf("with a report that says %v, the voter to remove is %d", stopping, got)
		}
	}
}

func TestARestartedNodeHasItsFoldersVote(t *testing.T) {
	c, m, voters := election("durable voter", "durable voter", "durable voter down", "durable")
	m.Members[3].Folder = m.Members[2].Folder
	if got := settleVoters(c, m, slices.Clone(voters)); !slices.Equal(got, voters) {
		t.Errorf("the voters are %d", got)
	}
	d := m.Draft()
	MarkVoters(d, voters)
	if d.Member(3).Voter || !d.Member(4).Voter {
		t.Errorf("the members are %+v", d.Members)
	}
}

func TestANewFolderAtADeadVotersAddressTakesItsVote(t *testing.T) {
	c, m, voters := election("durable voter", "durable voter", "durable voter down", "durable")
	m.Members[3].Address = m.Members[2].Address
	if got := settleVoters(c, m, voters); !slices.Equal(got, []clustermap.NodeID{101, 102, 104}) {
		t.Errorf("the voters are %d", got)
	}
}

func TestFoldersThatAreForcedFromOneMapStartDifferentEras(t *testing.T) {
	_, m, _ := election("durable voter", "durable voter", "durable voter")
	first := ForceQuorumAfterRestart(m, &peer.Identity{Incarnation: 8, Folder: 101})
	second := ForceQuorumAfterRestart(m, &peer.Identity{Incarnation: 9, Folder: 102})
	if first.Era() == second.Era() {
		t.Errorf("both start era %d, so neither fences the other", first.Era())
	}
}

func TestALeaseThatIsRenewedBetweenStepsIsWaitedOut(t *testing.T) {
	c, m, _ := election("voter")
	const step, renewal = 100 * time.Millisecond, 500 * time.Millisecond
	for now := step; now <= renewal+clustermap.WithClockMargin(m.Lease)+step; now += step {
		if now == renewal {
			c.NoteRenewal(1, now)
		}
		d := m.Draft()
		c.Step(d, now, nil)
		m = d.Map
		if m.Up(1) != (now <= renewal+clustermap.WithClockMargin(m.Lease)) {
			t.Fatalf("after %v, the node is up: %v", now, m.Up(1))
		}
	}
}
