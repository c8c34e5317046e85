package request

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strings"
	"sync"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

var (
	generation   = kvstore.Generation{1, 15: 2}
	longKey      = strings.Repeat("k", kvstore.MaxKeySize)
	longMeta     = make([]byte, kvstore.MaxMetaSize)
	piece        = hidden.Name{Kind: hidden.Piece, ID: hidden.ID{1, 2}, Number: math.MaxUint64}
	longPriority = block.Priority{UsedAt: math.MaxInt64, Depth: math.MaxUint32, Class: block.Reused}
	// longAttempt has the longest encoding.
	longAttempt = Attempt{WriteID: WriteID{Lane: math.MaxUint64, Call: math.MaxUint64, Index: MaxWritesPerCall - 1}, Number: math.MaxUint32, MapVersion: math.MaxUint64}

	requests = []Request{
		&Get{Key: longKey, Want: WantView, Handle: math.MaxUint64, MaxBytes: math.MaxUint64, Inline: math.MaxUint64, Options: ReadOptions{
			Extent: ExtentRange, Offset: -1, Length: -2, Clamp: true, MustMatch: true, Match: generation, NoneMatch: generation,
		}},
		&Put{Write{Key: "\x00\xff", Options: NewWriteOptions(kvstore.IfGeneration(generation), kvstore.Meta(longMeta))}, []byte("value")},
		&Reserve{Key: longKey, Handle: 3, Size: 5 << 30, AllowNonPrimary: true},
		&WriteAt{Handle: 3, Offset: 1 << 32, Data: []byte{0}},
		&Replicate{Mutation: Mutation{Key: "k", Info: kvstore.Info{Generation: generation}}, Round: RoundProbe, Epoch: math.MaxUint64, Sequence: math.MaxUint64},
		&Commit{AllowNonPrimary: true},
		&Put{Write: Write{Key: "k", Attempt: Attempt{WriteID: WriteID{Lane: 1, Call: 2, Index: 3}, Number: 4, MapVersion: 5}}},
		&Delete{Key: "k", Attempt: longAttempt},
		&Commit{Handle: 3, Size: 4, Attempt: longAttempt},
		&Resolve{Key: longKey, Attempt: longAttempt},
		&Replicate{
			Mutation: Mutation{Key: longKey, Info: kvstore.Info{Size: math.MaxInt64, Generation: generation, Meta: longMeta, Expires: TimeOf(maxExpiry - 1), Pinned: true}},
			Epoch:    math.MaxUint64, Sequence: math.MaxUint64, Handle: math.MaxUint64,
			WriteID: longAttempt.WriteID, Repair: Repair{Undo: longAttempt.WriteID, IsLost: true, Lost: generation},
		},
		&List{Query: kvstore.Query{Prefix: "a", Start: "b", End: "c", Delimiter: "/", Limit: -1}, Scope: Leases},
		&Get{Key: piece.Key(longKey), Options: ReadOptions{Hold: 1, Holder: math.MaxUint64, AnyReplica: true}},
		&Put{Write: Write{Key: piece.Key(longKey), Attempt: longAttempt, Options: WriteOptions{Meta: hidden.WithTrailer(longMeta, hidden.Striped, 1), Lease: &piece, Credit: 1 << 40, Unstored: true}}},
		&Grow{Handle: 1, Size: 2},
		&Attach{Name: "w", Handle: 1, Size: 2},
		&ReadAt{Handle: 1, Offset: 2, Size: 3},
		&Filled{Handle: 1, Offset: 2, Size: 3},
		&GetMany{Keys: AppendKey(nil, "k")},
		&PutMany{Attempt: Attempt{WriteID: WriteID{Lane: 1}}, Keys: AppendKey(nil, "k"), Values: AppendValue(nil, 2, []byte("v"))},
		&Release{Handle: 1},
		&Collect{ReplyID: 1},
		&Touch{Hashes: []byte("12345678")},
		&Flush{},
		&WriteBack{Prefix: longKey},
		&Refresh{Prefix: longKey},
		&Delete{Key: "k", Options: WriteOptions{Removal: RemoveFromMemory}},
		&Reserve{Key: "k", Options: NewWriteOptions(AsFetched(generation))},
		&Get{Key: "k", Options: NewReadOptions(ResidentOnly)},
		&List{Scope: BucketKeys},
		&Evict{Prefix: "p", Bytes: 1, SharedWith: 2},
		&Put{Write: Write{Key: "k", Options: WriteOptions{Unreplicated: true}}},
		&Replicate{Mutation: Mutation{Key: "k"}, Omitted: generation, Priority: longPriority},
		&UseBlocks{Namespace: longKey, Uses: []BlockUse{{ID: math.MaxUint64, Priority: longPriority}, {}}, Counts: BlockCounts{1, 2, 3, math.MaxUint64}},
		&FollowEviction{Namespace: "kv/", Horizon: block.Horizon{Bounds: [block.Classes]block.Priority{longPriority, {Depth: 1}}, Classes: 2}, ForQuota: true},
	}
	replies = []Reply{
		{},
		{Err: kvstore.ErrNotFound},
		{Err: kvstore.ErrUnavailable},
		{Err: kvstore.ErrOutcomeUnknown},
		{Err: ErrMoved},
		{Err: ErrRetry},
		{MapVersion: 1, SavedChanges: 2},
		{Err: ErrLeaseEnded},
		{EndedCompound: true},
		{Info: kvstore.Info{Size: 1 << 40, Generation: generation, Meta: longMeta}, Addr: 16, Next: longKey, Data: []byte("x")},
	}
)

func TestRequestsRoundTripAndTruncationsFail(t *testing.T) {
	seen := map[op]bool{}
	for _, want := range requests {
		seen[want.op()] = true
		frame := Append(nil, want, compat.Max)
		if _, fits := AppendWithin(nil, want, compat.Max, Overhead); !fits {
			t.Errorf("a %T takes %d bytes, and does not fit the overhead", want, len(frame))
		}
		if got, fits := AppendWithin([]byte{7}, want, compat.Max, len(frame)); fits || len(got) != 1 {
			t.Errorf("a %T made a frame of %d bytes, past its limit of %d", want, len(got), len(frame))
		}
		var d Decoder
		if got, rest, err := d.Decode(append(frame, 7), compat.Max); err != nil || len(rest) != 1 || !reflect.DeepEqual(got, want) {
			t.Errorf("a %T decoded as %+v, %v", want, got, err)
		}
		for n := range frame {
			if _, _, err := d.Decode(frame[:n], compat.Max); !errors.Is(err, wire.ErrMalformed) {
				t.Fatalf("a %T cut to %d bytes: %v", want, n, err)
			}
		}
	}
	if len(seen) != int(opCount)-1 {
		t.Errorf("only %d of the %d operations have a sample", len(seen), opCount-1)
	}
}

// A node decodes into requests that it has used before, and sizes a lane's results by the index.
func TestAWriteIDIsBoundedAndDoesNotOutlastItsRequest(t *testing.T) {
	var d Decoder
	for _, want := range []Request{&Replicate{WriteID: longAttempt.WriteID, Repair: Repair{IsLost: true}}, &Replicate{}} {
		if got, _, err := d.Decode(Append(nil, want, compat.Max), compat.Max); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%+v decoded as %+v, %v", want, got, err)
		}
	}
	beyond := &Put{Write: Write{Key: "k", Attempt: Attempt{WriteID: WriteID{Lane: 1, Index: MaxWritesPerCall}}}}
	if _, _, err := d.Decode(Append(nil, beyond, compat.Max), compat.Max); !errors.Is(err, wire.ErrMalformed) {
		t.Errorf("an index past the limit gave %v", err)
	}
}

// A listing sends one request to all nodes at once. The race detector fails this test if encoding writes to a field.
func TestGoroutinesMayEncodeOneMessageAtOnce(t *testing.T) {
	var frames [2][]byte
	var encoders sync.WaitGroup
	for i := range frames {
		encoders.Go(func() {
			for _, r := range requests {
				frames[i] = Append(frames[i], r, compat.Max)
			}
			for j := range replies {
				frames[i] = replies[j].Append(frames[i], compat.Max)
			}
		})
	}
	encoders.Wait()
	if !bytes.Equal(frames[0], frames[1]) {
		t.Error("the two encodings differ")
	}
}

func TestRepliesRoundTrip(t *testing.T) {
	for i, want := range replies {
		frame := want.Append(nil, compat.Max)
		var got Reply
		if _, err := got.Decode(frame, compat.Max); err != nil || !reflect.DeepEqual(got, want) || len(frame) > Overhead+len(want.Data) {
			t.Errorf("reply %d of %d bytes decoded as %+v, %v", i, len(frame), got, err)
		}
	}
}

func TestAnErrorKeepsItsKindAndStaysText(t *testing.T) {
	sent := Reply{Err: fmt.Errorf("%w: \x1b[2J", kvstore.ErrFull)}
	var got Reply
	if _, err := got.Decode(sent.Append(nil, compat.Max), compat.Max); err != nil || !errors.Is(got.Err, kvstore.ErrFull) || got.Err.Error() != "node is full: ?[2J" {
		t.Errorf("got %q, %v", got.Err, err)
	}
}

func TestBackpressureIsRetriedButIsNoMove(t *testing.T) {
	sent := Reply{Err: RetryError("too many requests are waiting")}
	var got Reply
	if _, err := got.Decode(sent.Append(nil, compat.Max), compat.Max); err != nil || !errors.Is(got.Err, ErrRetry) || errors.Is(got.Err, ErrMoved) {
		t.Errorf("got %q, %v", got.Err, err)
	}
}

func TestASizeIsCheckedBeforeADuration(t *testing.T) {
	for _, err := range []error{
		CheckRead(longKey+"k", &ReadOptions{Hold: -1}),
		CheckWrite("k", &WriteOptions{Meta: make([]byte, kvstore.MaxMetaSize+1), TTL: -1}),
	} {
		if !errors.Is(err, kvstore.ErrTooLarge) {
			t.Errorf("got %v", err)
		}
	}
}

func FuzzRequest(f *testing.F) {
	for _, r := range requests {
		f.Add(Append(nil, r, compat.Max))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		first, _, err := new(Decoder).Decode(frame, compat.Max)
		if err != nil {
			return
		}
		if second, _, err := new(Decoder).Decode(Append(nil, first, compat.Max), compat.Max); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}

func FuzzReply(f *testing.F) {
	for _, r := range replies {
		f.Add(r.Append(nil, compat.Max))
	}
	f.Add((&Reply{Data: AppendEntry(nil, &kvstore.Entry{Key: "a/", IsPrefix: true})}).Append(nil, compat.Max))
	answers := AppendFound([]byte{byte(Missing)}, &kvstore.Info{Size: 1, Generation: generation}, []byte("v"))
	f.Add((&Reply{Data: AppendFound(answers, &kvstore.Info{Size: 1, Pinned: true}, []byte("v"))}).Append(nil, compat.Max))
	f.Fuzz(func(t *testing.T, frame []byte) {
		var reply Reply
		rest, err := reply.Decode(frame, compat.Max)
		if err == nil && (len(rest) >= len(frame) || reply.Info.Size < 0) {
			t.Fatalf("accepted %+v", reply)
		}
		for data := reply.Data; len(data) > 0; data = rest {
			_, _, rest, _ = CutAnswer(data, new(kvstore.Info))
			if len(rest) >= len(data) {
				t.Fatal("an answer took no bytes")
			}
		}
		for data := reply.Data; len(data) > 0; data = rest {
			rest, _ = DecodeEntry(data, new(kvstore.Entry))
			if len(rest) >= len(data) {
				t.Fatal("an entry took no bytes")
			}
		}
	})
}
