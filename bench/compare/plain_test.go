package compare

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// plainServer is as much of TensorStore's protocol as one writer of whole chunks needs, over a map.
type plainServer struct {
	tsgrpc.UnimplementedKvStoreServiceServer
	values sync.Map
	writes atomic.Uint64
}

type plainValue struct{ generation, data []byte }

func servePlain([]string) error {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	tsgrpc.RegisterKvStoreServiceServer(server, new(plainServer))
	fmt.Println("ready", l.Addr())
	return server.Serve(l)
}

func stamped(generation []byte) *tsgrpc.GenerationAndTimestamp {
	return &tsgrpc.GenerationAndTimestamp{Generation: generation, Timestamp: timestamppb.Now()}
}

func (s *plainServer) Read(request *tsgrpc.ReadRequest, stream tsgrpc.KvStoreService_ReadServer) error {
	found, ok := s.values.Load(string(request.GetKey()))
	if !ok {
		return stream.Send(&tsgrpc.ReadResponse{GenerationAndTimestamp: stamped([]byte{2}), State: tsgrpc.ReadResponse_MISSING})
	}
	response := &tsgrpc.ReadResponse{GenerationAndTimestamp: stamped(found.(plainValue).generation), State: tsgrpc.ReadResponse_VALUE}
	for response.ValuePart = range slices.Chunk(found.(plainValue).data, 1<<20) {
		if err := stream.Send(response); err != nil {
			return err
		}
		response = new(tsgrpc.ReadResponse)
	}
	return nil
}

func (s *plainServer) Write(stream tsgrpc.KvStoreService_WriteServer) error {
	first, err := stream.Recv()
	value := plainValue{fmt.Append([]byte{0}, s.writes.Add(1)), first.GetValuePart()}
	for err == nil {
		var next *tsgrpc.WriteRequest
		next, err = stream.Recv()
		value.data = append(value.data, next.GetValuePart()...)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	s.values.Store(string(first.GetKey()), value)
	return stream.SendAndClose(&tsgrpc.WriteResponse{GenerationAndTimestamp: stamped(value.generation)})
}
