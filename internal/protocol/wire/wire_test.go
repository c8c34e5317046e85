package wire

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

var (
	generation = kvstore.Generation{1, 15: 2}
	longKey    = strings.Repeat("k", kvstore.MaxKeySize)
	longMeta   = make([]byte, kvstore.MaxMetaSize)
	// longStamp has the longest encoding.
	longStamp = request.Attempt{WriteID: request.WriteID{Lane: math.MaxUint64, Call: math.MaxUint64, Index: MaxWritesPerCall - 1}, Number: math.MaxUint32, MapVersion: math.MaxUint64}

	requests = []Request{
		{Op: OpGet, Key: longKey, Want: WantView, Handle: math.MaxUint64, Size: math.MaxUint64, Inline: math.MaxUint64, Read: request.ReadOptions{
			Extent: request.ExtentRange, Offset: -1, Length: -2, Clamp: true, MustMatch: true, Match: generation, NoneMatch: generation,
		}},
		{Op: OpPut, Key: "\x00\xff", Data: []byte("value"), Write: request.NewWriteOptions(kvstore.IfGeneration(generation), kvstore.Meta(longMeta))},
		{Op: OpReserve, Key: longKey, Handle: 3, Size: 5 << 30},
		{Op: OpWrite, Handle: 3, Offset: 1 << 32, Data: []byte{0}},
		{Op: OpFollow, Key: "k", Round: RoundProbe, Epoch: math.MaxUint64, Sequence: math.MaxUint64, Write: request.WriteOptions{Generation: generation}},
		{Op: OpCommit, AllowNonPrimary: true},
		{Op: OpPut, Key: "k", Attempt: request.Attempt{WriteID: request.WriteID{Lane: 1, Call: 2, Index: 3}, Number: 4, MapVersion: 5}},
		{Op: OpDelete, Key: "k", Attempt: longStamp},
		{Op: OpCommit, Handle: 3, Size: 4, Attempt: longStamp},
		{Op: OpResolve, Key: longKey, Attempt: longStamp},
		{
			Op: OpFollow, Key: longKey, Epoch: math.MaxUint64, Sequence: math.MaxUint64, Handle: math.MaxUint64, Size: math.MaxUint64, Expires: maxExpiry - 1,
			Write: request.WriteOptions{Generation: generation, Meta: longMeta}, Attempt: longStamp, Repair: &Repair{Undo: longStamp.WriteID, IsLost: true, Lost: generation},
		},
		{Op: OpList, Query: kvstore.Query{Prefix: "a", Start: "b", End: "c", Delimiter: "/", Limit: -1}},
	}
	replies = []Reply{
		{},
		{Err: kvstore.ErrNotFound},
		{Err: kvstore.ErrUnavailable},
		{Err: kvstore.ErrOutcomeUnknown},
		{Err: ErrMoved},
		{Info: kvstore.Info{Size: 1 << 40, Generation: generation, Meta: longMeta}, Addr: 16, Next: longKey, Data: []byte("x")},
	}
)

func TestRequestsRoundTripAndTruncationsFail(t *testing.T) {
	for _, want := range requests {
		frame := want.Append(nil)
		if len(frame) > want.MaxSize() || want.MaxSize() > Overhead+len(want.Data) {
			t.Errorf("op %d takes %d bytes; MaxSize is %d", want.Op, len(frame), want.MaxSize())
		}
		var got Request
		if rest, err := got.Decode(append(frame, 7)); err != nil || len(rest) != 1 || !reflect.DeepEqual(got, want) {
			t.Errorf("op %d decoded as %+v, %v", want.Op, got, err)
		}
		for n := range frame {
			if _, err := got.Decode(frame[:n]); !errors.Is(err, ErrMalformed) {
				t.Fatalf("op %d cut to %d bytes: %v", want.Op, n, err)
			}
		}
	}
}

// A node decodes into requests that it has used before, and sizes a lane's results by the index.
func TestAStampIsBoundedAndDoesNotOutlastItsRequest(t *testing.T) {
	var got Request
	for _, want := range []Request{{Op: OpFollow, Key: "k", Attempt: longStamp, Repair: &Repair{IsLost: true}}, {Op: OpFollow, Key: "k"}} {
		if _, err := got.Decode(want.Append(nil)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%+v decoded as %+v, %v", want, got, err)
		}
	}
	beyond := Request{Op: OpPut, Key: "k", Attempt: request.Attempt{WriteID: request.WriteID{Lane: 1, Index: MaxWritesPerCall}}}
	if _, err := got.Decode(beyond.Append(nil)); !errors.Is(err, ErrMalformed) {
		t.Errorf("an index past the limit gave %v", err)
	}
}

func TestRepliesRoundTrip(t *testing.T) {
	for i, want := range replies {
		frame := want.Append(nil)
		var got Reply
		if _, err := got.Decode(frame); err != nil || !reflect.DeepEqual(got, want) || len(frame) > Overhead+len(want.Data) {
			t.Errorf("reply %d of %d bytes decoded as %+v, %v", i, len(frame), got, err)
		}
	}
}

func TestAnErrorKeepsItsKindAndStaysText(t *testing.T) {
	sent := Reply{Err: fmt.Errorf("%w: \x1b[2J", kvstore.ErrFull)}
	var got Reply
	if _, err := got.Decode(sent.Append(nil)); err != nil || !errors.Is(got.Err, kvstore.ErrFull) || got.Err.Error() != "node is full: ?[2J" {
		t.Errorf("got %q, %v", got.Err, err)
	}
}

func FuzzRequest(f *testing.F) {
	for _, r := range requests {
		f.Add(r.Append(nil))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var first, second Request
		if _, err := first.Decode(frame); err != nil {
			return
		}
		if _, err := second.Decode(first.Append(nil)); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}

func FuzzReply(f *testing.F) {
	for _, r := range replies {
		f.Add(r.Append(nil))
	}
	f.Add((&Reply{Data: AppendEntry(nil, &kvstore.Entry{Key: "a/", IsPrefix: true})}).Append(nil))
	f.Fuzz(func(t *testing.T, frame []byte) {
		var reply Reply
		rest, err := reply.Decode(frame)
		if err == nil && (len(rest) >= len(frame) || reply.Info.Size < 0) {
			t.Fatalf("accepted %+v", reply)
		}
		for data := reply.Data; len(data) > 0; data = rest {
			if rest, _ = DecodeEntry(data, new(kvstore.Entry)); len(rest) >= len(data) {
				t.Fatal("an entry took no bytes")
			}
		}
	})
}
