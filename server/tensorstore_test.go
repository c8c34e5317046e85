package server_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/tsgrpc"
	"github.com/remotedram/remotedram/server"
)

// stock speaks to a node as TensorStore does, with gRPC's default limit on messages.
type stock struct {
	tsgrpc.KvStoreServiceClient
	t      *testing.T
	addr   string
	native *client.Client
}

var noValue = []byte{2}

func newStock(t *testing.T) stock {
	return connectStock(t, testutil.Shm.Start(t, server.Config{Memory: 32 << 20}).Addr())
}

func connectStock(t *testing.T, address string) stock {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	testutil.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return stock{tsgrpc.NewKvStoreServiceClient(conn), t, address, testutil.Shm.Dial(t, address)}
}

// tryWrite writes the key "k".
func (s stock) tryWrite(value, ifEqual []byte) (*tsgrpc.GenerationAndTimestamp, error) {
	stream, err := s.Write(s.t.Context())
	testutil.Must(s.t, err)
	for first := true; (first || len(value) > 0) && err == nil; first = false {
		n := min(len(value), 1<<20)
		err, value = stream.Send(&tsgrpc.WriteRequest{Key: []byte("k"), GenerationIfEqual: ifEqual, ValuePart: value[:n]}), value[n:]
	}
	response, closeErr := stream.CloseAndRecv()
	if closeErr == nil && err != nil {
		s.t.Fatal("the node answered before the stream had ended")
	}
	return response.GetGenerationAndTimestamp(), closeErr
}

func (s stock) write(value, ifEqual []byte) *tsgrpc.GenerationAndTimestamp {
	s.t.Helper()
	version, err := s.tryWrite(value, ifEqual)
	testutil.Must(s.t, err)
	return version
}

// read returns the first message, with the data of all.
func (s stock) read(req *tsgrpc.ReadRequest) (*tsgrpc.ReadResponse, error) {
	stream, err := s.Read(s.t.Context(), req)
	testutil.Must(s.t, err)
	first, err := stream.Recv()
	for err == nil {
		var next *tsgrpc.ReadResponse
		next, err = stream.Recv()
		if errors.Is(err, io.EOF) {
			return first, nil
		} else if err == nil && len(first.GetValuePart()) == 0 {
			s.t.Fatal("a first message without data was not the last")
		}
		first.ValuePart = append(first.ValuePart, next.GetValuePart()...)
	}
	return nil, err
}

func (s stock) list(req *tsgrpc.ListRequest) (keys []string) {
	stream, err := s.List(s.t.Context(), req)
	for err == nil {
		var response *tsgrpc.ListResponse
		response, err = stream.Recv()
		for _, entry := range response.GetEntry() {
			keys = append(keys, fmt.Sprintf("%s=%d", entry.GetKey(), entry.GetSize()))
		}
	}
	testutil.WantError(s.t, err, io.EOF)
	return keys
}

func TestTensorStoreReadsDecideInOrder(t *testing.T) {
	s := newStock(t)
	current := s.write([]byte("0123456789"), nil).GetGeneration()
	info, err := s.native.Stat(t.Context(), "k")
	testutil.Must(t, err)
	if want := append([]byte{0}, info.Generation[:]...); !bytes.Equal(current, want) {
		t.Fatalf("the generation is %x, want %x", current, want)
	}
	span := func(start, end int64) *tsgrpc.ByteRange {
		return &tsgrpc.ByteRange{InclusiveMin: start, ExclusiveMax: end}
	}
	for i, c := range []struct {
		key            string
		span           *tsgrpc.ByteRange
		equal, unequal []byte
		want           string
	}{
		{key: "k", want: "VALUE 0123456789"},
		{key: "k", span: span(0, 0), want: "VALUE "},
		{key: "k", span: span(2, 5), want: "VALUE 234"},
		{key: "k", span: span(10, -1), want: "VALUE "},
		{key: "k", span: span(-3, -1), want: "VALUE 789"},
		{key: "k", span: span(11, -1), want: "OutOfRange"},
		{key: "k", span: span(0, 11), want: "OutOfRange"},
		{key: "k", span: span(-11, -1), want: "OutOfRange"},
		{key: "k", span: span(math.MinInt64, -1), want: "OutOfRange"},
		{key: "k", span: span(5, 2), want: "InvalidArgument"},
		{key: "k", span: span(-2, 5), want: "InvalidArgument"},
		{key: "k", span: span(0, -2), want: "InvalidArgument"},
		{key: "k", equal: current, unequal: noValue, want: "VALUE 0123456789"},
		{key: "k", unequal: current, span: span(0, 11), want: "UNSPECIFIED "},
		{key: "k", equal: noValue, want: "UNSPECIFIED "},
		{key: "k", equal: current[1:], want: "UNSPECIFIED "},
		{key: "gone", equal: current, unequal: noValue, span: span(0, 11), want: "MISSING "},
		{key: strings.Repeat("k", kvstore.MaxKeySize+1), want: "InvalidArgument"},
	} {
		response, err := s.read(&tsgrpc.ReadRequest{Key: []byte(c.key), ByteRange: c.span, GenerationIfEqual: c.equal, GenerationIfNotEqual: c.unequal})
		got, generation := fmt.Sprintf("%v %s", response.GetState(), response.GetValuePart()), current
		if err != nil {
			got, generation = status.Code(err).String(), nil
		} else if c.key != "k" {
			generation = noValue
		}
		if got != c.want || !bytes.Equal(response.GetGenerationAndTimestamp().GetGeneration(), generation) {
			t.Errorf("case %d: got %q and %v, want %q and %x", i, got, response.GetGenerationAndTimestamp(), c.want, generation)
		}
	}
}

func TestTensorStoreConditionsAreAnswers(t *testing.T) {
	s := newStock(t)
	first := s.write(nil, noValue)
	last := first
	for _, condition := range [][]byte{noValue, {0}, {0, 1, 2}, first.GetGeneration()[1:], make([]byte, 17)} {
		written := s.write(make([]byte, 9<<20), condition)
		deleted, err := s.Delete(t.Context(), &tsgrpc.DeleteRequest{Key: []byte("k"), GenerationIfEqual: condition})
		testutil.Must(t, err)
		for _, version := range []*tsgrpc.GenerationAndTimestamp{written, deleted.GetGenerationAndTimestamp()} {
			stamp := version.GetTimestamp().AsTime()
			if len(version.GetGeneration()) > 0 || !stamp.After(last.GetTimestamp().AsTime()) || time.Since(stamp) < 250*time.Millisecond {
				t.Fatalf("condition %x gave %v after %v", condition, version, last)
			}
			last = version
		}
	}
	for _, condition := range [][]byte{s.write([]byte("new"), first.GetGeneration()).GetGeneration(), noValue, nil} {
		deleted, err := s.Delete(t.Context(), &tsgrpc.DeleteRequest{Key: []byte("k"), GenerationIfEqual: condition})
		if got := deleted.GetGenerationAndTimestamp().GetGeneration(); err != nil || !bytes.Equal(got, noValue) {
			t.Fatalf("condition %x gave %x, %v", condition, got, err)
		}
	}
}

func TestATensorStoreThatIsTooOldIsToldSo(t *testing.T) {
	s := newStock(t)
	// The last byte comes from the clock. In one generation of eight, an old client would change nothing.
	var current []byte
	for try := 0; try < 1000 && (current == nil || current[16]&0x03 != 0x03); try++ {
		time.Sleep(time.Microsecond)
		current = s.write(nil, nil).GetGeneration()
	}
	cleaned := bytes.Clone(current)
	cleaned[16] &^= 0x12
	for _, condition := range [][]byte{{0x05}, cleaned} {
		_, writeErr := s.tryWrite([]byte("value"), condition)
		_, deleteErr := s.Delete(t.Context(), &tsgrpc.DeleteRequest{Key: []byte("k"), GenerationIfEqual: condition})
		_, readErr := s.read(&tsgrpc.ReadRequest{Key: []byte("k"), GenerationIfEqual: condition})
		for _, err := range []error{writeErr, deleteErr, readErr} {
			if status.Code(err) != codes.FailedPrecondition {
				t.Errorf("condition %x gave %v", condition, err)
			}
		}
	}
}

func TestTensorStoreValuesFillTheNode(t *testing.T) {
	s := newStock(t)
	value := pattern.New(1, 28<<20)
	s.write(value, nil)
	if _, err := s.tryWrite(pattern.New(2, 8<<20), nil); status.Code(err) != codes.ResourceExhausted {
		t.Fatalf("a write to a full node gave %v", err)
	}
	response, err := s.read(&tsgrpc.ReadRequest{Key: []byte("k")})
	if err != nil || !bytes.Equal(response.GetValuePart(), value) {
		t.Fatalf("read %d bytes, %v", len(response.GetValuePart()), err)
	}
	testutil.AwaitStatus(t, s.addr, testutil.NothingHeld)
}

func TestTensorStoreCancelledWriteStoresNothing(t *testing.T) {
	s := newStock(t)
	ctx, cancel := context.WithCancel(t.Context())
	stream, err := s.Write(ctx)
	testutil.Must(t, err)
	testutil.Must(t, stream.Send(&tsgrpc.WriteRequest{Key: []byte("k"), ValuePart: make([]byte, 3<<20)}))
	testutil.AwaitStatus(t, s.addr, func(status *proto.NodeStatus) bool { return !testutil.NothingHeld(status) })
	cancel()
	if keys := testutil.AwaitStatus(t, s.addr, testutil.NothingHeld).GetKeys(); keys != 0 {
		t.Fatalf("the node has %d keys", keys)
	}
}

func TestTensorStoreListsAndDeletesRanges(t *testing.T) {
	s := newStock(t)
	// Together the keys are longer than a message.
	long := strings.Repeat("p", 4000)
	var want []string
	for i := range 2100 {
		_, err := s.native.Put(t.Context(), fmt.Sprintf("%s%04d", long, i), make([]byte, i%7))
		testutil.Must(t, err)
		want = append(want, fmt.Sprintf("%s%04d=%d", long[1:], i, i%7))
	}
	if got := s.list(&tsgrpc.ListRequest{StripPrefixLength: 1}); !slices.Equal(got, want) {
		t.Fatalf("listed %d keys, want %d", len(got), len(want))
	}
	span := func(start, end string) *tsgrpc.KeyRange {
		return &tsgrpc.KeyRange{InclusiveMin: []byte(long + start), ExclusiveMax: []byte(long + end)}
	}
	if got := s.list(&tsgrpc.ListRequest{Range: span("0003", "0005"), StripPrefixLength: math.MaxUint64}); !slices.Equal(got, []string{"=3", "=4"}) {
		t.Fatalf("listed %q", got)
	}
	if _, err := s.Delete(t.Context(), &tsgrpc.DeleteRequest{}); status.Code(err) != codes.InvalidArgument {
		t.Fatalf("a delete of nothing gave %v", err)
	}
	for _, c := range []struct {
		span *tsgrpc.KeyRange
		left uint64
	}{{span("0009", "0001"), 2100}, {span("0000", "0100"), 2000}, {&tsgrpc.KeyRange{}, 0}} {
		_, err := s.Delete(t.Context(), &tsgrpc.DeleteRequest{Range: c.span})
		if left := testutil.Status(t, s.addr).GetKeys(); err != nil || left != c.left {
			t.Fatalf("%d keys are left, want %d: %v", left, c.left, err)
		}
	}
}

func TestTensorStoreCanUseAnyNode(t *testing.T) {
	var stocks []stock
	for _, node := range testutil.GRPC.StartCluster(t, 3, server.Config{Memory: 32 << 20, Partitions: 16, Lease: 30 * time.Second}) {
		stocks = append(stocks, connectStock(t, node.Addr()))
	}
	condition := noValue
	for i, s := range stocks {
		value := pattern.New(uint64(i+2), 3<<20)
		condition = s.write(value, condition).GetGeneration()
		for _, reader := range stocks {
			response, err := reader.read(&tsgrpc.ReadRequest{Key: []byte("k"), GenerationIfEqual: condition})
			if keys := reader.list(&tsgrpc.ListRequest{}); err != nil || len(condition) == 0 || !bytes.Equal(response.GetValuePart(), value) || len(keys) != 1 {
				t.Fatalf("after a write to node %d, %s has %q: %v", i, reader.addr, keys, err)
			}
		}
	}
}
