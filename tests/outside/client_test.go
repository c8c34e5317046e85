//go:build ucx

package outside

import (
	"bytes"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/server"
)

func TestAValueComesBackOverUCX(t *testing.T) {
	node, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", Memory: 8 << 20, Devices: []string{"none"}})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	c, err := client.Dial(t.Context(), node.Addr(), client.WithTransport("ucx"), client.WithDevices("none"))
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()

	want := bytes.Repeat([]byte("remotedram"), 100_000)
	if _, err := c.Put(t.Context(), "k", want); err != nil {
		t.Fatal(err)
	}
	if got, _, err := c.Get(t.Context(), "k"); !bytes.Equal(got, want) {
		t.Errorf("got %d other bytes, or %v", len(got), err)
	}
}
