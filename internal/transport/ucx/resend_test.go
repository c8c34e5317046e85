//go:build ucx

package ucx

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/internal/transport"
)

var must = check.Must

// patiently returns a context that ends only if the test hangs.
func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// twoRails returns the ends of a session that has two rails, both over TCP on loopback.
func twoRails(t *testing.T) (client *conn, node *link) {
	newEnd := func(atNode bool) *link {
		var nics []*nic
		for range 2 {
			n, err := openInterface("lo", nil, false, clientRole(0))
			must(t, err)
			t.Cleanup(n.close)
			nics = append(nics, n)
		}
		l, err := newLink(nics, transport.Secret{1}, atNode)
		must(t, err)
		t.Cleanup(l.close)
		return l
	}
	client, node = &conn{link: newEnd(false)}, newEnd(true)
	must(t, node.connect(client.link.describeWorkers()))
	must(t, client.link.connect(node.describeWorkers()))
	for rail := range 2 {
		client.link.sendHello(rail)
	}
	await(t, client.link, "both rails", func() bool { return client.link.usableRails() == firstRails(2) })
	return client, node
}

// await waits until condition, which runs under the link's lock, is true.
func await(t *testing.T, l *link, what string, condition func() bool) {
	t.Helper()
	for ctx := patiently(t); ctx.Err() == nil; time.Sleep(time.Millisecond) {
		l.mu.Lock()
		met := condition()
		l.mu.Unlock()
		if met {
			return
		}
	}
	t.Fatal("waited in vain for", what)
}

func awaitNoReplyKept(t *testing.T, node *link) {
	t.Helper()
	await(t, node, "the replies to be dropped", func() bool {
		return !slices.ContainsFunc(node.slots[:], func(s slot) bool { return s.sent != nil })
	})
}

// ask sends a request in a slot, and has the node take it.
func ask(t *testing.T, client *conn, node *link, slot int) {
	t.Helper()
	must(t, client.Send(slot, append(client.Buffer(slot), "request"...)))
	_, _, err := node.nextRequest(patiently(t))
	must(t, err)
}

// answer has the node reply in a slot, and checks that the reply arrives.
func answer(t *testing.T, client *conn, node *link, slot int) {
	t.Helper()
	node.sendReply(slot, []byte("reply"))
	reply, err := client.Receive(patiently(t), slot)
	if err != nil || string(reply) != "reply" {
		t.Fatalf("got %q and %v", reply, err)
	}
	client.Discard(slot)
}

// The client has no rail left on which to ask again, so the node must not rely on the one that it heard from last.
func TestASlowReplyArrivesWhicheverRailHasGoneSilent(t *testing.T) {
	for silent := range 2 {
		client, node := twoRails(t)
		ask(t, client, node, 0)
		await(t, node, "the request on both rails", func() bool { return node.slots[0].askedOn == firstRails(2) })
		client.link.stopListening[silent]()
		answer(t, client, node, 0)
	}
}

func TestANodeKeepsNoReplyForAnIdleClient(t *testing.T) {
	client, node := twoRails(t)
	for slot := range transport.Slots {
		ask(t, client, node, slot)
	}
	for slot := range transport.Slots {
		answer(t, client, node, slot)
	}
	awaitNoReplyKept(t, node)
}

func TestAReceiptThatAFailedRailHasLostIsSentAgain(t *testing.T) {
	client, node := twoRails(t)
	// A session starts with its first rail as its home.
	ask(t, client, node, 0)
	node.stopListening[0]()
	answer(t, client, node, 0)
	await(t, client.link, "the first receipt", func() bool { return !client.link.watching })
	client.link.failRails(only(0), errSilentRail)
	awaitNoReplyKept(t, node)
}

func TestALateReceiptSparesLaterReplies(t *testing.T) {
	client, node := twoRails(t)
	ask(t, client, node, 0)
	answer(t, client, node, 0)
	ask(t, client, node, 1)
	// The client hears nothing more, so it sends no receipt of its own for the second reply.
	for _, stop := range client.link.stopListening {
		stop()
	}
	node.sendReply(1, []byte("reply"))
	client.link.send(header{number: 1, slot: receiptSlot}, nil)
	await(t, node, "the first reply alone to be dropped", func() bool { return node.slots[0].sent == nil && node.slots[1].sent != nil })
}
