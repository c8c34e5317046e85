package jobs

import (
	"context"
	"os"
	"slices"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/proto"
)

// stableService writes through a node's stable gRPC service, as a client of a distant release does. It reads both through that
// service and through the client.
func stableService(ctx context.Context, r *run) (func(context.Context) error, error) {
	sizes := []int{100, 100, 5000, 5000, 70_000, 1_500_000}
	err := r.withStableService(ctx, func(service proto.StoreClient) error {
		for i, size := range sizes {
			if err := putByStableService(ctx, service, r.key(i), r.value(i, size)); err != nil {
				return err
			}
		}
		_, err := service.Flush(ctx, &proto.FlushRequest{Prefix: []byte(r.prefix)})
		return err
	})
	return func(ctx context.Context) error {
		if err := r.wantAll(ctx, r.prefix, sizes); err != nil {
			return err
		}
		return r.withStableService(ctx, func(service proto.StoreClient) error { return r.checkByStableService(ctx, service, len(sizes)) })
	}, err
}

func (r *run) withStableService(ctx context.Context, use func(proto.StoreClient) error) error {
	identity, err := auth.Credentials{}.Identity(os.Getenv)
	if err != nil {
		return err
	}
	channel, err := control.Dial(auth.With(ctx, identity), r.Address)
	if err != nil {
		return err
	}
	defer channel.Close()
	return use(proto.NewStoreClient(channel))
}

func putByStableService(ctx context.Context, service proto.StoreClient, key string, value []byte) error {
	stream, err := service.Put(ctx)
	if err != nil {
		return err
	}
	// The answer has the error of any request.
	for part := range slices.Chunk(value, 1<<20) {
		_ = stream.Send(&proto.PutRequest{Key: []byte(key), Data: part})
	}
	_ = stream.Send(&proto.PutRequest{Last: true})
	_, err = stream.CloseAndRecv()
	return err
}

// checkByStableService reads the job's keys.
func (r *run) checkByStableService(ctx context.Context, service proto.StoreClient, count int) error {
	read := func(key []byte) (grpc.ServerStreamingClient[proto.GetResponse], error) {
		return service.Get(ctx, &proto.GetRequest{Key: key})
	}
	return wantStreamed(r, count, read, (*proto.GetResponse).GetData)
}
