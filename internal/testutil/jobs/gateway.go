package jobs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

const gatewayJob = "tensorstore"

// GatewayPrefix is the prefix under which a job speaks to a node as stock TensorStore does, with no credentials.
const GatewayPrefix = gatewayJob + "/"

// gateway writes through a node's gateway for TensorStore. It reads both through the gateway and through the client.
func gateway(ctx context.Context, r *run) (func(context.Context) error, error) {
	sizes := []int{100, 100, 100, 5000, 5000, 5000, 70_000, 70_000, 1_500_000}
	err := r.withGateway(func(service tsgrpc.KvStoreServiceClient) error {
		for i, size := range sizes {
			if err := writeByGateway(ctx, service, r.key(i), r.value(i, size)); err != nil {
				return err
			}
		}
		return nil
	})
	return func(ctx context.Context) error {
		if err := r.wantAll(ctx, r.prefix, sizes); err != nil {
			return err
		}
		return r.withGateway(func(service tsgrpc.KvStoreServiceClient) error { return r.checkByGateway(ctx, service, len(sizes)) })
	}, err
}

func (r *run) withGateway(use func(tsgrpc.KvStoreServiceClient) error) error {
	conn, err := grpc.NewClient(r.Address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(tsgrpc.NewKvStoreServiceClient(conn))
}

func writeByGateway(ctx context.Context, service tsgrpc.KvStoreServiceClient, key string, value []byte) error {
	stream, err := service.Write(ctx)
	if err != nil {
		return err
	}
	for part := range slices.Chunk(value, 1<<20) {
		_ = stream.Send(&tsgrpc.WriteRequest{Key: []byte(key), ValuePart: part}) // the answer has any error
	}
	_, err = stream.CloseAndRecv()
	return err
}

// checkByGateway reads and lists the job's keys, and then deletes them.
func (r *run) checkByGateway(ctx context.Context, service tsgrpc.KvStoreServiceClient, count int) error {
	read := func(key []byte) (grpc.ServerStreamingClient[tsgrpc.ReadResponse], error) {
		return service.Read(ctx, &tsgrpc.ReadRequest{Key: key})
	}
	if err := wantStreamed(r, count, read, (*tsgrpc.ReadResponse).GetValuePart); err != nil {
		return err
	}
	keys := &tsgrpc.KeyRange{InclusiveMin: []byte(r.prefix), ExclusiveMax: []byte(kvstore.PrefixEnd(r.prefix))}
	pages, err := receiveAll(service.List(ctx, &tsgrpc.ListRequest{Range: keys}))
	if err != nil {
		return err
	}
	listed := 0
	for _, page := range pages {
		listed += len(page.GetEntry())
	}
	if listed != count {
		return fmt.Errorf("the gateway lists %d keys, want %d", listed, count)
	}
	_, err = service.Delete(ctx, &tsgrpc.DeleteRequest{Range: keys})
	return errors.Join(err, r.wantListed(ctx, kvstore.Query{Prefix: r.prefix}, nil))
}
