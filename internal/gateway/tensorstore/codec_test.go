package tensorstore

import (
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// The input is several messages in a row, which protobuf merges. It may be cut short, and may end in noise.
func TestTheCodecDecodesAsProtobufDoes(t *testing.T) {
	some := rapid.SliceOfN(rapid.Byte(), 0, 300)
	rapid.Check(t, func(t *rapid.T) {
		var data []byte
		for range rapid.IntRange(0, 3).Draw(t, "messages") {
			req := &tsgrpc.WriteRequest{Key: some.Draw(t, "key"), GenerationIfEqual: some.Draw(t, "condition"), ValuePart: some.Draw(t, "part")}
			data, _ = proto.MarshalOptions{}.MarshalAppend(data, req)
		}
		if rapid.Bool().Draw(t, "damaged") {
			data = append(data[:rapid.IntRange(0, len(data)).Draw(t, "end")], some.Draw(t, "noise")...)
		}
		cut := rapid.IntRange(0, len(data)).Draw(t, "cut")
		got, want := new(pooledRequest), new(tsgrpc.WriteRequest)
		defer got.free()
		err, wantErr := newCodec().Unmarshal(mem.BufferSlice{mem.SliceBuffer(data[:cut]), mem.SliceBuffer(data[cut:])}, got), proto.Unmarshal(data, want)
		if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(&got.WriteRequest, want) {
			t.Fatalf("got %v, %v; want %v, %v", got, err, want, wantErr)
		}
	})
}
