package tensorstore

import (
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/gateway/access"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// newCodec returns the codec for the service's server. It is protobuf's codec, except that it saves a copy of each part
// of a value when it is given a pooledResponse or a pooledRequest. It passes all other messages through, so other
// services can share the server.
func newCodec() encoding.CodecV2 { return codec{encoding.GetCodecV2(grpcproto.Name)} }

type codec struct{ encoding.CodecV2 }

// pooledResponse is a response whose part of the value is in a buffer from the pool. Sending it passes the buffer to
// gRPC, which returns it to the pool.
type pooledResponse struct {
	response *tsgrpc.ReadResponse
	part     *[]byte
}

// pooledRequest is a request whose ValuePart points into a buffer from the pool. That part is valid until the next
// message is received into the request, or the request is freed.
type pooledRequest struct {
	tsgrpc.WriteRequest
	buffer *[]byte
}

func (in *pooledRequest) free() {
	if in.buffer != nil {
		access.Parts.Put(in.buffer)
		in.buffer = nil
	}
}

// valuePartField returns the number of a message's value_part field.
func valuePartField(m proto.Message) protowire.Number {
	return m.ProtoReflect().Descriptor().Fields().ByName("value_part").Number()
}

// Marshal encodes a pooledResponse as two slices: the other fields with the part's tag and length, and then the part's
// own buffer.
func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	out, pooled := v.(pooledResponse)
	if !pooled {
		return c.CodecV2.Marshal(v)
	}
	// A short part is copied, or it would occupy a whole buffer for as long as its reader is stalled.
	if len(*out.part) < access.PartSize/8 {
		defer access.Parts.Put(out.part)
		out.response.ValuePart = *out.part
		return c.CodecV2.Marshal(out.response)
	}
	head, err := proto.Marshal(out.response)
	if err != nil {
		return nil, err
	}
	head = protowire.AppendVarint(protowire.AppendTag(head, valuePartField(out.response), protowire.BytesType), uint64(len(*out.part)))
	return mem.BufferSlice{mem.SliceBuffer(head), mem.NewBuffer(out.part, &access.Parts)}, nil
}

// Unmarshal copies a pooledRequest's message once, into a buffer from the pool. It leaves the part there, and has
// protobuf decode only the other fields. If the part occurs more than once, the last one wins, as in protobuf.
func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	in, pooled := v.(*pooledRequest)
	if !pooled {
		return c.CodecV2.Unmarshal(data, v)
	}
	in.free()
	in.buffer = access.Parts.Get(data.Len())
	data.CopyTo(*in.buffer)
	var others, part []byte
	for rest, wanted := *in.buffer, valuePartField(in); len(rest) > 0; {
		number, kind, n := protowire.ConsumeField(rest)
		if n < 0 {
			return protowire.ParseError(n)
		} else if number == wanted && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(rest)
			part, _ = protowire.ConsumeBytes(rest[tag:])
		} else {
			others = append(others, rest[:n]...)
		}
		rest = rest[n:]
	}
	err := proto.Unmarshal(others, &in.WriteRequest)
	in.ValuePart = part
	return err
}
