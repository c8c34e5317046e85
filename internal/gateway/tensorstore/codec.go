package tensorstore

import (
	"sync"

	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// Codec returns what a server of the service must use. It is protobuf's, but spares the parts of values its copy.
func Codec() encoding.CodecV2 { return codec{encoding.GetCodecV2(grpcproto.Name)} }

type codec struct{ encoding.CodecV2 }

// partPool has buffers for a part and its message's other fields. Unlike gRPC's own pool, it clears none.
type partPool struct{ pool sync.Pool }

const partRoom = partSize + 8<<10

var parts partPool

func (p *partPool) Get(length int) *[]byte {
	buffer, _ := p.pool.Get().(*[]byte)
	if buffer == nil || cap(*buffer) < length {
		buffer = new(make([]byte, max(length, partRoom)))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *partPool) Put(buffer *[]byte) { p.pool.Put(buffer) }

// outgoing is a response whose value part is in a buffer of the pool. Sending it gives that back.
type outgoing struct {
	response *tsgrpc.ReadResponse
	part     *[]byte
}

// incoming is a request whose value part is valid until the next is received into it, or it is freed.
type incoming struct {
	tsgrpc.WriteRequest
	buffer *[]byte
}

func (in *incoming) free() {
	if in.buffer != nil {
		parts.Put(in.buffer)
		in.buffer = nil
	}
}

func valuePartOf(m proto.Message) protowire.Number {
	return m.ProtoReflect().Descriptor().Fields().ByName("value_part").Number()
}

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	out, ours := v.(outgoing)
	if !ours {
		return c.CodecV2.Marshal(v)
	}
	// A short part is copied, or it would keep a whole buffer for as long as its reader is stalled.
	if len(*out.part) < partSize/8 {
		defer parts.Put(out.part)
		out.response.ValuePart = *out.part
		return c.CodecV2.Marshal(out.response)
	}
	head, err := proto.Marshal(out.response)
	if err != nil {
		return nil, err
	}
	head = protowire.AppendVarint(protowire.AppendTag(head, valuePartOf(out.response), protowire.BytesType), uint64(len(*out.part)))
	return mem.BufferSlice{mem.SliceBuffer(head), mem.NewBuffer(out.part, &parts)}, nil
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	in, ours := v.(*incoming)
	if !ours {
		return c.CodecV2.Unmarshal(data, v)
	}
	in.free()
	in.buffer = parts.Get(data.Len())
	data.CopyTo(*in.buffer)
	var others, part []byte
	for rest, wanted := *in.buffer, valuePartOf(in); len(rest) > 0; {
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
