package client_test

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// laterNode passes sessions on to a node, and claims a layout that no client knows.
type laterNode struct {
	proto.UnimplementedNodeServer
	node proto.NodeClient
}

func (l laterNode) Map(ctx context.Context, req *proto.MapRequest) (*proto.MapResponse, error) {
	return l.node.Map(ctx, req)
}

func (l laterNode) Session(stream proto.Node_SessionServer) error {
	onward, err := l.node.Session(stream.Context())
	for err == nil {
		var req *proto.SessionRequest
		var response *proto.SessionResponse
		req, err = stream.Recv()
		if err != nil || onward.Send(req) != nil {
			break
		}
		response, err = onward.Recv()
		if err == nil {
			if layout := response.GetOpened().GetLayout(); layout != nil {
				layout.Version++
			}
			err = stream.Send(response)
		}
	}
	return err
}

func TestAnUnknownLayoutIsNotRead(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		conn, err := grpc.NewClient(path.Start(t, server.Config{Memory: 8 << 20}).Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
		must(t, err)
		defer conn.Close()
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		proxy := grpc.NewServer()
		proto.RegisterNodeServer(proxy, laterNode{node: proto.NewNodeClient(conn)})
		go func() { _ = proxy.Serve(listener) }()
		defer proxy.Stop()

		// The node advertises its own address, so this also shows that a client keeps to the one it was given.
		c := path.Dial(t, listener.Addr().String())
		for _, size := range []int{100, 1 << 20} {
			put(t, c, "k", 1, size)
			wantValue(t, c, "k", 1)
			info, err := c.Stat(t.Context(), "k")
			must(t, err)
			must(t, c.Delete(t.Context(), "k", kvstore.IfGeneration(info.Generation)))
		}
		// The node counts only the reads that it is asked for.
		testutil.AwaitStatus(t, conn.Target(), func(s *proto.NodeStatus) bool {
			_, _ = c.Stat(t.Context(), "k")
			return s.GetRates().GetReads() > 10
		})
	}, testutil.Shm)
}
