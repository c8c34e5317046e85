package membership

import (
	"context"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/proto/peer"
)

// call makes a call that is safe to repeat.
func call[Request, Response any](ctx context.Context, all *control.Channels, address string,
	method func(peer.PeerClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	err = all.Call(ctx, address, func(channel *control.Channel) (err error) {
		response, err = method(peer.NewPeerClient(channel), ctx, request)
		return err
	})
	return response, err
}
