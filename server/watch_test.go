package server_test

import (
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

func beginWatches(t *testing.T, s *control.Session, watches ...*proto.Watch) proto.Node_WatchClient {
	stream, err := s.Node.Watch(metadata.AppendToOutgoingContext(s.Alive, grpcpath.SecretHeader, string(s.Secret[:])))
	must(t, err)
	must(t, stream.Send(&proto.WatchRequest{Begin: watches}))
	return stream
}

func watchOf(id int, key string) *proto.Watch {
	return &proto.Watch{Id: uint64(id), Key: []byte(key), Generation: make([]byte, len(kvstore.Generation{}))}
}

func TestAWatchOfAnotherPrefixIsRefused(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	response, err := beginWatches(t, s.open(t, "other"), watchOf(1, "ours/k")).Recv()
	must(t, err)
	var reply request.Reply
	_, err = reply.Decode(response.GetReply(), compat.Max)
	must(t, err)
	testutil.WantError(t, reply.Err, kvstore.ErrDenied)
}

func TestABadWatchEndsOnlyItsSession(t *testing.T) {
	var tooMany []*proto.Watch
	for id := range request.MaxWatches + 1 {
		tooMany = append(tooMany, watchOf(id, "other"))
	}
	withBystander(t, testutil.GRPC, func(address string) {
		for _, watches := range [][]*proto.Watch{{watchOf(1, "a"), watchOf(1, "b")}, {{Id: 1}}, {watchOf(1, string(noise(1, kvstore.MaxKeySize+1)))}, tooMany} {
			s := open(t, address)
			beginWatches(t, s, watches...)
			wantEnd(t, s, "a watch is wrong")
		}
	})
}
